// A non-cryptographic hash that is the same in every process, which `std::hash` does not promise.
#pragma once

#include <cstdint>
#include <string_view>

namespace shoal::detail {

class Hash {
 public:
  constexpr Hash& add(std::uint64_t word) {
    state_ = (state_ ^ word) + 0x9e3779b97f4a7c15;
    state_ = (state_ ^ (state_ >> 30)) * 0xbf58476d1ce4e5b9;
    state_ = (state_ ^ (state_ >> 27)) * 0x94d049bb133111eb;
    state_ ^= state_ >> 31;
    return *this;
  }
  constexpr Hash& add(std::string_view text) {
    for (const char each : text) add(static_cast<unsigned char>(each));
    return add(text.size());
  }
  constexpr std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 0;
};

}  // namespace shoal::detail
