// The owner of a file descriptor.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "support/thread.hpp"

namespace shoal {
inline namespace support {

class Descriptor {
 public:
  Descriptor() = default;
  // A negative number, as a failed system call returns, makes an empty descriptor.
  explicit Descriptor(int number) : number_(number) {
    // In a process that has closed a standard stream, what it prints must not land in our file.
    if (number < 0 || number > STDERR_FILENO) return;
    number_ = fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(number);
  }
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ < 0) return;
    const NoCancellation no_cancellation;
    close(number_);
  }

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

}  // namespace support
}  // namespace shoal
