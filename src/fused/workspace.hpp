// Memory that a runner or a fused operator keeps from call to call, aligned to a cache line.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace shoal::detail {

// Uninitialised memory that only grows. Fresh pages would cost more than a transfer in one host.
template <class T>
class Workspace {
 public:
  // What it held may be lost.
  T* reserve(std::size_t count) {
    if (count > capacity_) {
      capacity_ = 0;
      memory_.reset();
      memory_.reset(static_cast<T*>(operator new(count * sizeof(T), line)));
      capacity_ = count;
    }
    return data();
  }
  T* data() const { return memory_.get(); }

 private:
  static constexpr std::align_val_t line{64};
  struct Free {
    void operator()(T* memory) const { operator delete(memory, line); }
  };

  std::unique_ptr<T, Free> memory_;
  std::size_t capacity_ = 0;
};

}  // namespace shoal::detail
