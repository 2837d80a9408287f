// The part of `ConnectionManager` that infers from closed connections whether a peer has gone, and
// how certain that is.
//
// A live rank only ever resets a connection. So an orderly close proves that the process has ended,
// and an ending process always closes its simplex connections that way, after all of their frames.
#include <fmt/core.h>

#include <algorithm>

#include "shoal/error.hpp"
#include "transport/net/connection_manager.hpp"

namespace shoal::detail {
namespace {

// The close notice of a rank that is not connected to us comes separately, and may be late.
constexpr std::chrono::milliseconds close_notice_grace(50);
constexpr int max_drain_attempts = 64;
constexpr std::chrono::milliseconds keepalive_period(250);

}  // namespace

void ConnectionManager::record_end(int peer, Evidence evidence, StreamState cause, int path) {
  PeerState& remote = peers_[peer];
  // A rank that was presumed dead may have gone on without us, so its later end changes nothing.
  if (remote.evidence == Evidence::presumed || evidence < remote.evidence) return;
  if (remote.evidence == Evidence::none) {
    remote.last_input = remote.ended_at = Clock::now();
    for (const auto& connection : remote.connections) {
      if (connection->is_open()) connection->stream()->expect_end();
    }
  }
  remote.evidence = evidence;
  remote.end_cause = cause;
  remote.ended_path = path;
}

void ConnectionManager::presume_dead(int peer, StreamState cause, int path) {
  PeerState& remote = peers_[peer];
  if (remote.evidence == Evidence::presumed) return;
  record_end(peer, remote.leaving ? Evidence::certain : Evidence::presumed, cause, path);
  if (remote.evidence != Evidence::presumed) return;
  for (const auto& connection : remote.connections) connection->reset();
  const std::lock_guard lock(losses_mutex_);
  presumed_dead_.push_back(peer);
}

void ConnectionManager::report_losses(int peer) {
  std::size_t& reported = peers_[peer].losses_reported;
  for (std::unique_lock lock(losses_mutex_); reported < presumed_dead_.size(); lock.lock()) {
    const auto lost = static_cast<std::uint64_t>(presumed_dead_[reported]);
    lock.unlock();
    send_control(peer, {.kind = Frame::Kind::lost_peer, .group = lost});
    ++reported;
  }
}

void ConnectionManager::on_closed(PeerConnection& connection) {
  if (connection.stream() == nullptr) return;
  const StreamState state = connection.stream()->state;
  connection.reset();
  PeerState& peer = peers_[connection.peer];
  std::erase(peer.half_duplex_out, &connection);
  std::erase(peer.half_duplex_in, &connection);
  // The dialer may have dropped it before the handshake's end. Our own connection will tell.
  const bool has_bad_input = state == StreamState::invalid || state == StreamState::altered;
  if (!connection.dialled && !connection.has_received && !has_bad_input) return;
  if (state == StreamState::closed)
    return record_end(connection.peer, Evidence::certain, state, connection.path);
  const bool we_write = connection.dialled || connection.is_half_duplex();
  if (state != StreamState::reset || !we_write)
    return presume_dead(connection.peer, state, connection.path);
  // A process that ends with our frames unread also causes a reset. A new dial then gets a refusal.
  if (has_ended(connection.peer)) return;
  record_end(connection.peer, Evidence::refusal, StreamState::closed, connection.path);
  if (!peer.leaving) peer.liveness_check = &dial(connection.peer, 0);
}

void ConnectionManager::check_keepalives(Clock::time_point now) {
  if (now < next_keepalive_.load()) return;
  next_keepalive_ = now + keepalive_period;
  for (PeerState& peer : peers_) {
    const PeerLock lock(peer.mutex);
    // NOLINTNEXTLINE(modernize-loop-convert): a connection that has ended may add another
    for (std::size_t index = 0; index < peer.connections.size(); ++index) {
      PeerConnection& connection = *peer.connections[index];
      if (!connection.is_open()) continue;
      connection.stream()->check_keepalive(now);
      if (!connection.is_open())
        connection.is_started() ? on_closed(connection) : on_dialer_handshake(connection);
    }
  }
}

// This process may not have run during the grace period, so a close notice may be unread.
void ConnectionManager::read_what_has_come() {
  try {
    for (int attempt = 0; attempt < max_drain_attempts && progress_all();) ++attempt;
  } catch (const Error&) {
    // A connection that cannot be accepted says nothing about the peer that has ended.
  }
  // Another thread may be in the middle of that notice.
  const std::lock_guard lock(acceptor_mutex_);
}

// Over a slow link, the kernel of a process that has ended may go on sending for long.
bool ConnectionManager::is_draining(int peer, Clock::time_point now) {
  PeerState& remote = peers_[peer];
  const auto may_bring_input = [&](const auto& connection) {
    return connection->is_open() &&
           (connection->brings_input() ||
            (connection.get() == remote.liveness_check && evidence_of(peer) == Evidence::refusal));
  };
  if (std::ranges::none_of(remote.connections, may_bring_input)) return false;
  if (std::exchange(remote.has_new_input, false)) remote.last_input = now;
  if (now - remote.last_input < keep_alive_) return true;
  const bool refuses = remote.end_cause == StreamState::refused;
  presume_dead(peer, refuses ? StreamState::blocked : StreamState::silent, remote.ended_path);
  return false;
}

Liveness ConnectionManager::liveness_of(int peer, Clock::time_point now) {
  if (!has_ended(peer)) return Liveness::alive;
  PeerState& remote = peers_[peer];
  PeerLock lock(remote.mutex);
  if (!remote.drained) {
    if (now < remote.ended_at + close_notice_grace) return Liveness::alive;
    lock.unlock();
    read_what_has_come();
    lock.lock();
    if (is_draining(peer, now)) return Liveness::alive;
    remote.drained = true;
    for (const auto& connection : remote.connections) connection->reset();
  }
  return remote.leaving && remote.evidence != Evidence::presumed ? Liveness::left : Liveness::died;
}

Evidence ConnectionManager::evidence_of(int peer) const {
  const PeerState& remote = peers_[peer];
  return remote.evidence == Evidence::refusal && remote.leaving ? Evidence::certain
                                                                : remote.evidence.load();
}

std::string ConnectionManager::cause_of_death(int peer) const {
  const PeerState& remote = peers_[peer];
  const std::string address = addresses_[peer].at(network_of(remote.ended_path)).text();
  switch (remote.end_cause) {
    case StreamState::silent:
      return fmt::format("{} does not answer, so its host or the link to it is down", address);
    case StreamState::refused:
      return fmt::format(
          "{} refuses connections, so its process is gone or a firewall is in the way", address);
    case StreamState::blocked:
      return fmt::format("a firewall or a route rejects connections to {}", address);
    case StreamState::reset:
      return fmt::format(
          "the connection to {} was reset, so that rank has given this one up for dead or a "
          "firewall is in the way",
          address);
    case StreamState::broken:
      return fmt::format(
          "{} answers, but UCX cannot reach it. Check that link, UCX_TLS and UCX_NET_DEVICES",
          address);
    case StreamState::invalid:
      return fmt::format("what came from {} could not be authenticated or taken in", address);
    case StreamState::altered:
      return fmt::format("what came from {} was altered on the way: it failed TLS's check",
                         address);
    case StreamState::reported:
      return fmt::format("{} and another rank cannot reach each other", address);
    case StreamState::open:
    case StreamState::closed: break;
  }
  return fmt::format("its process at {} was killed, crashed or skipped its exit handlers", address);
}

}  // namespace shoal::detail
