// Decides whether a waiting thread yields its core or sleeps.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <optional>

#include "support/clock.hpp"

namespace shoal::detail {

// Yielding is the quickest way to hand a core to another rank. But an unrelated busy process keeps
// the core for a whole time slice, whereas a sleeper would have been woken ahead of it. So several
// long yields suspend yielding for a while. Any thread may use it.
class YieldPolicy {
 public:
  // A yield does not count as long if the core's other ranks account for its length.
  void allow_for(double ranks_per_core) {
    long_yield_ =
        std::max<Clock::duration>(time_slice, static_cast<int>(ranks_per_core) * time_per_rank);
  }

  // Returns how long the core was away, or nothing if the caller should sleep instead.
  std::optional<Clock::duration> yield() {
    const Clock::time_point before = Clock::now();
    if (before < resume_.load(std::memory_order_relaxed)) return std::nullopt;
    sched_yield();
    const Clock::duration away = Clock::now() - before;
    int penalty = penalty_.load(std::memory_order_relaxed);
    const bool was_long = away > long_yield_.load(std::memory_order_relaxed);
    penalty = was_long ? penalty + long_yield_penalty : std::max(penalty - 1, 0);
    if (penalty > 2 * long_yield_penalty) {
      penalty = 2 * long_yield_penalty;
      resume_.store(before + std::min(10 * away, max_suspension), std::memory_order_relaxed);
    }
    penalty_.store(penalty, std::memory_order_relaxed);
    return away;
  }

 private:
  static constexpr Clock::duration time_slice = std::chrono::milliseconds(1);
  static constexpr Clock::duration time_per_rank = std::chrono::microseconds(250);
  static constexpr Clock::duration max_suspension = std::chrono::milliseconds(30);
  // It takes this many quick yields to make up for a long one.
  static constexpr int long_yield_penalty = 32;

  std::atomic<Clock::duration> long_yield_{time_slice};
  std::atomic<int> penalty_{0};
  std::atomic<Clock::time_point> resume_{};
};

}  // namespace shoal::detail
