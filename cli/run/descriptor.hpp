#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "errors.hpp"

namespace shoal::cli {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

struct Pipe {
  static Pipe make() {
    std::array<int, 2> ends{};
    checked(pipe2(ends.data(), O_CLOEXEC), "make a pipe");
    return {Descriptor(ends[0]), Descriptor(ends[1])};
  }

  Descriptor reader;
  Descriptor writer;
};

}  // namespace shoal::cli
