// The floating-point modes that a program may give a thread, set without the library's code.
#pragma once

#include <array>
#include <cfenv>
#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace shoal::test {

enum class Mode { standard, flushing, upward, downward, toward_zero, trapping };
inline constexpr std::array every_mode{Mode::standard, Mode::flushing,    Mode::upward,
                                       Mode::downward, Mode::toward_zero, Mode::trapping};

#if defined(__x86_64__)
inline constexpr std::uint64_t flush_bits = 0x8040;  // Flush to zero, and denormals are zero.
inline std::uint64_t control_bits() { return _mm_getcsr() & ~0x3fU; }
inline void set_control_bits(std::uint64_t bits) { _mm_setcsr(bits); }
#else
inline constexpr std::uint64_t flush_bits = 1 << 24;
inline std::uint64_t control_bits() {
  std::uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
inline void set_control_bits(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#endif

// The calling thread has the mode while this lives, and threads that it starts inherit it.
class InMode {
 public:
  explicit InMode(Mode mode) {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
    if (mode == Mode::flushing) set_control_bits(control_bits() | flush_bits);
    if (mode == Mode::upward) std::fesetround(FE_UPWARD);
    if (mode == Mode::downward) std::fesetround(FE_DOWNWARD);
    if (mode == Mode::toward_zero) std::fesetround(FE_TOWARDZERO);
    if (mode == Mode::trapping) {
      feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW);
    }
    bits_ = control_bits();
  }
  InMode(const InMode&) = delete;
  InMode& operator=(const InMode&) = delete;
  ~InMode() { std::fesetenv(&before_); }

  bool is_intact() const { return control_bits() == bits_; }

 private:
  std::fenv_t before_{};
  std::uint64_t bits_ = 0;
};

}  // namespace shoal::test
