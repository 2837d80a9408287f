#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>

#include "base/settings.hpp"

namespace shoal::detail {

// Yielding is the quickest way to hand a core to another rank. But an unrelated busy process keeps
// the core for a whole time slice, whereas a sleeper would have been woken ahead of it. So after a
// long yield we do without for a while. Any thread may use it.
class Courtesy {
 public:
  // False if the caller should sleep instead.
  bool yield() {
    const Clock::time_point before = Clock::now();
    if (before < resume_.load(std::memory_order_relaxed)) return false;
    sched_yield();
    const Clock::duration away = Clock::now() - before;
    if (away > long_yield) {
      resume_.store(before + std::min(16 * away, longest_abstinence), std::memory_order_relaxed);
    }
    return true;
  }

 private:
  static constexpr Clock::duration long_yield = std::chrono::milliseconds(1);
  static constexpr Clock::duration longest_abstinence = std::chrono::milliseconds(100);

  std::atomic<Clock::time_point> resume_{};
};

}  // namespace shoal::detail
