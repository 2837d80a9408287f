#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>

#include "base/doorbell.hpp"
#include "support/descriptor.hpp"

namespace shoal::detail {

// The thread that serves a rank's connections while no other does: it answers peers, and wakes the
// rank's sleepers. While another thread polls them it stays away, so that packets wake nobody.
class Watcher {
 public:
  // `serve` does what there is to do, and returns a descriptor to wait on, or -1 to be called
  // again.
  explicit Watcher(std::function<int()> serve);
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  ~Watcher();

  void note_poll() { polled_.store(true, std::memory_order_relaxed); }
  // For a thread that has polled, and is about to sleep.
  void take_over() {
    polled_ = false;
    bell_.fence_and_ring();
  }

 private:
  void run();

  std::function<int()> serve_;
  std::atomic<bool> polled_{false};
  std::atomic<bool> stopping_{false};
  Doorbell bell_;
  Descriptor stop_event_;
  std::thread thread_;
};

}  // namespace shoal::detail
