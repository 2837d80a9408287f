// A rank's clean exit: it sends close notices to remote ranks, and waits for its output to arrive.
#pragma once

#include <list>
#include <span>
#include <vector>

#include "transport/net/connection_manager.hpp"

namespace shoal::detail {

class GracefulShutdown {
 public:
  // `timeout` bounds the wait for a live peer that reads nothing, such as a stopped process.
  GracefulShutdown(ConnectionManager& connections, std::span<const int> peers, Seconds timeout);

  // Serves the connections once, for a rank that waits for something else before it leaves.
  static void keep_connections_moving(ConnectionManager& connections);
  // Never waits. False once there is nothing more to wait for.
  bool advance();

 private:
  // A connection made only to send a close notice, to a peer that has no usable one.
  struct CloseNotice : PeerConnection {
    Clock::time_point deadline;
  };

  bool advance_notices(Clock::time_point now);

  ConnectionManager& connections_;
  Seconds timeout_;
  std::vector<int> unnotified_;
  std::list<CloseNotice> notices_;
  Clock::time_point last_notified_ = Clock::now();
  Clock::time_point last_progress_ = last_notified_;
  ConnectionManager::Undelivered least_left_{UINT64_MAX, UINT64_MAX};
};

}  // namespace shoal::detail
