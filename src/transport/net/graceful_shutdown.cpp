#include "transport/net/graceful_shutdown.hpp"

#include <algorithm>

#include "shoal/error.hpp"

namespace shoal::detail {
namespace {

// However large the job, close notices take no more descriptors than this.
constexpr std::size_t max_notices_at_once = 64;
// The wait for all but completed calls' data. It allows for a lost SYN, which is resent after 1 s.
constexpr std::chrono::seconds short_wait(2);

}  // namespace

GracefulShutdown::GracefulShutdown(ConnectionManager& connections, std::span<const int> peers,
                                   Seconds timeout)
    : connections_(connections), timeout_(timeout) {
  for (const int peer : peers) {
    if (connections.has_ended(peer)) continue;
    const PeerLock lock = connections.lock(peer);
    PeerConnection* const connection = connections.ready_connection(peer, 0);
    if (connection != nullptr) connection->send({.kind = Frame::Kind::close});
    if (connection == nullptr || connection->has_backlog()) unnotified_.push_back(peer);
  }
  connections.mark_final_output();
}

bool GracefulShutdown::advance_notices(Clock::time_point now) {
  // If no host answers, this one is cut off.
  if (now - last_notified_ > 2 * short_wait) unnotified_.clear();
  for (; !unnotified_.empty() && notices_.size() < max_notices_at_once; unnotified_.pop_back()) {
    CloseNotice& notice = notices_.emplace_back();
    notice.deadline = now + short_wait;
    try {
      connections_.dial_close_notice(notice, unnotified_.back());
    } catch (const Error&) {
      // No descriptor is free. Try again if an earlier notice will give one back.
      notices_.pop_back();
      if (notices_.empty()) unnotified_.clear();
      break;
    }
  }
  notices_.remove_if([&](CloseNotice& notice) {
    notice.advance_handshake();
    // No input is expected, but only a read notices a refused connection.
    std::byte unused{};
    const iovec room{&unused, 1};
    notice.stream()->read({&room, 1});
    const bool done = !notice.is_open() || (notice.handshake->output().empty() &&
                                            notice.stream()->unacknowledged() == 0);
    if (done) last_notified_ = now;
    return done || now > notice.deadline;
  });
  return !notices_.empty() || !unnotified_.empty();
}

void GracefulShutdown::keep_connections_moving(ConnectionManager& connections) try {
  connections.check_keepalives(Clock::now());
  connections.progress_all(ConnectionManager::IfBusy::wait);
} catch (const Error&) {
  // A connection that cannot be accepted must not cost the other peers their data.
}

// The kernel would deliver the rest by itself, but it gives up on a stopped peer after some
// minutes, and a container's network ends with its processes.
bool GracefulShutdown::advance() {
  const Clock::time_point now = Clock::now();
  keep_connections_moving(connections_);
  const bool is_notifying = advance_notices(now);
  const ConnectionManager::Undelivered left = connections_.undelivered();
  if (left.committed < least_left_.committed || left.all < least_left_.all) last_progress_ = now;
  least_left_ = {std::min(least_left_.committed, left.committed),
                 std::min(least_left_.all, left.all)};
  return is_notifying ||
         (left.all != 0 && now - last_progress_ < (left.committed != 0 ? timeout_ : short_wait));
}

}  // namespace shoal::detail
