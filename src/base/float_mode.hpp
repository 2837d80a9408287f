// Keeps results independent of the calling thread's floating-point mode.
#pragma once

#include <cstdint>

#if !defined(__x86_64__) && !defined(__aarch64__)
#include <cfenv>
#endif

namespace shoal::detail {

// A thread's rounding direction, treatment of subnormals and trapped exceptions. The default one
// rounds to nearest even, keeps subnormals and traps nothing.
class FloatMode {
 public:
#if defined(__x86_64__)
  static FloatMode current() {
    FloatMode mode;
    asm volatile("stmxcsr %0" : "=m"(mode.mxcsr_));
    return mode;
  }
  void apply() const { asm volatile("ldmxcsr %0" : : "m"(mxcsr_) : "memory"); }
  // The lowest six bits only record exceptions.
  bool is_default() const { return (mxcsr_ & ~0x3fU) == FloatMode().mxcsr_; }

 private:
  // The x87 unit has a mode of its own, which only `long double` uses.
  std::uint32_t mxcsr_ = 0x1f80;
#elif defined(__aarch64__)
  static FloatMode current() {
    FloatMode mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode.fpcr_));
    return mode;
  }
  void apply() const { asm volatile("msr fpcr, %0" : : "r"(fpcr_) : "memory"); }
  bool is_default() const { return fpcr_ == 0; }

 private:
  std::uint64_t fpcr_ = 0;
#else
  static FloatMode current() {
    FloatMode mode;
    mode.is_saved_ = std::fegetenv(&mode.saved_) == 0;
    return mode;
  }
  void apply() const { std::fesetenv(is_saved_ ? &saved_ : FE_DFL_ENV); }
  bool is_default() const { return !is_saved_; }

 private:
  std::fenv_t saved_{};
  bool is_saved_ = false;
#endif
};

// Switches this thread to the default mode for a scope. If the thread has that mode already, it
// costs one register read.
//
// It orders calls and memory accesses, but a compiler may move arithmetic on registers out of its
// scope. For such code, use `in_default_float_mode`.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : saved_(FloatMode::current()) {
    if (!saved_.is_default()) [[unlikely]]
      FloatMode().apply();
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() {
    if (!saved_.is_default()) [[unlikely]]
      saved_.apply();
  }

 private:
  FloatMode saved_;
};

// Calls `compute` in such a way that the compiler can neither inline nor move the call.
template <class Compute>
[[gnu::noinline]] auto call_in_order(Compute& compute) {
  asm volatile("" : : "r"(&compute) : "memory");
  return compute();
}

template <class Compute>
auto in_default_float_mode(Compute compute) {
  const DefaultFloatMode mode;
  return call_in_order(compute);
}

}  // namespace shoal::detail
