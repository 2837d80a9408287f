// The thread that progresses a rank's network connections while no other thread does.
#pragma once

#include <atomic>
#include <functional>
#include <thread>

#include "base/doorbell.hpp"
#include "support/descriptor.hpp"

namespace shoal::detail {

// It answers peers and wakes the rank's sleeping threads. While another thread polls the network,
// it does not wait on the sockets, so that arriving packets cause no wake-ups.
class NetProgressThread {
 public:
  // `progress` does pending work, and returns a descriptor to wait on, or -1 if there is more.
  explicit NetProgressThread(std::function<int()> progress);
  ~NetProgressThread();

  void note_poll() { polled_.store(true, std::memory_order_relaxed); }
  // A thread that has polled calls this before it sleeps.
  void take_over() {
    polled_ = false;
    doorbell_.fence_and_ring();
  }

 private:
  void run();

  std::function<int()> progress_;
  std::atomic<bool> polled_{false};
  std::atomic<bool> stopping_{false};
  Doorbell doorbell_;
  Descriptor stop_event_;
  std::thread thread_;
};

}  // namespace shoal::detail
