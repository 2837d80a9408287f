// Reports the end of an operation to the flight recorder and to its Work's duration.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "flight_recorder.hpp"
#include "support/clock.hpp"

namespace shoal::pytorch {

// It starts when it is made. Any thread may use it, and the first `stop` counts.
class Stopwatch {
 public:
  float stop() {
    const float now = std::chrono::duration<float, std::milli>(Clock::now() - start_).count();
    float earlier = running;
    return milliseconds_.compare_exchange_strong(earlier, now) ? now : earlier;
  }

 private:
  static constexpr float running = -1;

  const Clock::time_point start_ = Clock::now();
  std::atomic<float> milliseconds_ = running;
};

struct OpTrace {
  void end(bool succeeded) const {
    const auto milliseconds = stopwatch ? std::optional(stopwatch->stop()) : std::nullopt;
    if (record) flight_recorder::retire(*record, succeeded, milliseconds);
  }

  std::optional<flight_recorder::RecordId> record;
  std::shared_ptr<Stopwatch> stopwatch;  // Null unless the group times its calls.
};

}  // namespace shoal::pytorch
