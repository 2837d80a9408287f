#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>

#include "support/clock.hpp"

namespace shoal::detail {

// Yielding is the quickest way to hand a core to another rank. But an unrelated busy process keeps
// the core for a whole time slice, whereas a sleeper would have been woken ahead of it. So after
// several long yields we do without for a while. Any thread may use it.
class YieldPolicy {
 public:
  // A yield also lasts while each of the core's other ranks has its turn, which is no cause to
  // stop.
  void allow_for(double ranks_per_core) {
    long_yield_ = std::max<Clock::duration>(time_slice, static_cast<int>(ranks_per_core) * turn);
  }

  // False if the caller should sleep instead.
  bool yield() {
    const Clock::time_point before = Clock::now();
    if (before < resume_.load(std::memory_order_relaxed)) return false;
    sched_yield();
    const Clock::duration away = Clock::now() - before;
    int grudge = grudge_.load(std::memory_order_relaxed);
    const bool was_long = away > long_yield_.load(std::memory_order_relaxed);
    grudge = was_long ? grudge + weight : std::max(grudge - 1, 0);
    if (grudge > 2 * weight) {
      grudge = 2 * weight;
      resume_.store(before + std::min(10 * away, longest_abstinence), std::memory_order_relaxed);
    }
    grudge_.store(grudge, std::memory_order_relaxed);
    return true;
  }

 private:
  static constexpr Clock::duration time_slice = std::chrono::milliseconds(1);
  static constexpr Clock::duration turn = std::chrono::microseconds(250);
  static constexpr Clock::duration longest_abstinence = std::chrono::milliseconds(30);
  // It takes this many quick yields to make up for a long one.
  static constexpr int weight = 32;

  std::atomic<Clock::duration> long_yield_{time_slice};
  std::atomic<int> grudge_{0};
  std::atomic<Clock::time_point> resume_{};
};

}  // namespace shoal::detail
