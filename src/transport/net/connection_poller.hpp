// Moves a rank's connections: on the threads that wait for them, or else in the background.
#pragma once

#include <functional>
#include <optional>

#include "transport/net/connection_manager.hpp"
#include "transport/net/net_progress_thread.hpp"

namespace shoal::detail {

// Any thread may use it.
class ConnectionPoller {
 public:
  // `after_poll` runs with no lock held. The doorbell rings whenever anything has moved.
  ConnectionPoller(ConnectionManager& connections, Doorbell& doorbell,
                   std::function<void()> after_poll)
      : connections_(connections), doorbell_(doorbell), after_poll_(std::move(after_poll)) {}

  void start_thread();
  void stop_thread();

  // The caller holds no lock.
  void poll(ConnectionManager::IfBusy if_busy);
  // Mostly polls only the `likely` connection, if there is one, which saves the system call that
  // asks which are ready. `lock` is that peer's, and is released for a moment.
  void poll(PeerLock& lock, PeerConnection* likely);
  // A thread that has polled calls this before it sleeps.
  void before_sleep() { thread_->take_over(); }

 private:
  void finish_poll(bool moved);

  ConnectionManager& connections_;
  Doorbell& doorbell_;
  std::function<void()> after_poll_;
  std::optional<NetProgressThread> thread_;
};

}  // namespace shoal::detail
