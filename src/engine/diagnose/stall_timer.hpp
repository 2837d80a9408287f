// Measures how long a count of steps has stood still.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "support/clock.hpp"

namespace shoal::detail {

class StallTimer {
 public:
  // Nothing if `steps` has changed since the last call.
  std::optional<Clock::duration> length(std::uint64_t steps, Clock::time_point now) {
    if (std::exchange(steps_, steps) == steps) return now - since_;
    since_ = now;
    return std::nullopt;
  }

 private:
  std::uint64_t steps_ = UINT64_MAX;
  Clock::time_point since_;
};

}  // namespace shoal::detail
