// The lock under which a thread advances a group's calls.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "support/thread.hpp"

namespace shoal::detail {

// Unlike a mutex, it is released by a plain store. No contender needs waking, because the holder
// never waits for long, and gives way as soon as the lock is contended.
class ProgressLock {
 public:
  bool try_take() { return !held_.exchange(true, std::memory_order_acquire); }
  void take() {
    if (!try_take()) contend();
  }
  void release() { held_.store(false, std::memory_order_release); }
  bool is_contended() const { return contenders_.load(std::memory_order_relaxed) != 0; }

 private:
  [[gnu::noinline]] void contend() {
    const NoCancellation no_cancellation;
    ++contenders_;
    for (int tries = 0; !try_take(); ++tries) {
      // A yield does not reach a holder of lower priority.
      if (tries < 64) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
    }
    --contenders_;
  }

  std::atomic<bool> held_{false};
  std::atomic<int> contenders_{0};
};

}  // namespace shoal::detail
