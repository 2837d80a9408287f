// The part of `NetTransport` that shares ranks' status, for the diagnosis of stalls and deaths.
#include <algorithm>
#include <climits>
#include <thread>

#include "base/interrupt.hpp"
#include "transport/net/net_transport.hpp"

namespace shoal::detail {
namespace {

// No group has this id, but a live peer still answers a probe of it.
constexpr std::uint64_t no_group = 0;

}  // namespace

void NetTransport::on_snapshot(NetPeer& net_peer, PeerConnection& connection, const Frame& frame) {
  net_peer.probed = false;
  if (frame.bytes == 0) net_peer.absent_at = net_peer.probed_at;
  // Snapshots may overtake each other, so one that shows a failure or an end is never replaced.
  std::unique_ptr<StatusSnapshot>& held = net_peer.snapshot;
  const bool is_final = held && (held->failure_code != 0 || held->retired != 0);
  if (frame.bytes != 0 && !is_final) held = std::move(connection.snapshot);
}

// Two ranks that cannot reach each other must not both stay in the job. The first to say so stays,
// unless the other shares this rank's memory.
void NetTransport::on_lost_peer(PeerConnection& connection, std::uint64_t rank) {
  const int lost = static_cast<int>(std::min<std::uint64_t>(rank, INT_MAX));
  connections_.presume_dead(is_remote(lost) ? lost : connection.peer, StreamState::reported);
}

void NetTransport::answer_probe(int peer, std::uint64_t group) {
  if (connections_.has_ended(peer)) return;
  if (group == no_group) connections_.report_losses(peer);
  const Teardown notice = teardown_.load();
  const Frame frame{.kind = Frame::Kind::teardown, .bytes = sizeof notice, .group = group};
  connections_.send_control(peer, frame, &notice);
  send_snapshot(peer, group);
}

void NetTransport::send_snapshot(int peer, std::uint64_t group) {
  StatusSnapshot snapshot{};
  Frame frame{.kind = Frame::Kind::snapshot, .bytes = sizeof snapshot, .group = group};
  const auto found = groups_.find(group);
  if (found != groups_.end() && found->second.control_block != nullptr) {
    snapshot = snapshot_of(*found->second.control_block);
    snapshot.messages_sent = found->second.peers[peer].messages_sent;
  } else if (retired_.contains(group)) {
    snapshot = retired_.snapshot_for(group, peer);
  } else {
    frame.bytes = 0;
  }
  connections_.send_control(peer, frame, &snapshot);
}

void NetTransport::probe(std::uint64_t group, int peer) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  NetPeer& net_peer = groups_[group].peers[peer];
  if (net_peer.probed)
    return connections_.check_descriptors(peer, Clock::now() - net_peer.probed_at);
  net_peer.probed_at = Clock::now();
  connections_.send_control(peer, {.kind = Frame::Kind::probe, .group = group});
  net_peer.probed = true;
}

void NetTransport::push_snapshot(const ControlBlock& control_block,
                                 std::span<const int> peers) try {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  for (const int peer : peers) {
    if (peers.size() > max_dials_per_notice && !connections_.is_connected(peer)) continue;
    try {
      send_snapshot(peer, control_block.id);
    } catch (const Error&) {
      // No descriptor was free to dial this peer. Connected peers need none, so go on.
    }
  }
} catch (const std::exception&) {
  // Peers that wait for us will probe.
}

std::unique_ptr<StatusSnapshot> NetTransport::take_snapshot(std::uint64_t group, int peer) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  auto& peers = groups_[group].peers;
  const auto found = peers.find(peer);
  if (found == peers.end() || !found->second.snapshot) return nullptr;
  NetPeer& net_peer = found->second;
  // Do not wait for messages that a dead process may never deliver.
  const bool is_current =
      std::ranges::equal(net_peer.messages_arrived, net_peer.snapshot->messages_sent,
                         std::greater_equal()) ||
      connections_.liveness_of(peer, Clock::now()) != Liveness::alive;
  return is_current ? std::move(net_peer.snapshot) : nullptr;
}

std::optional<Teardown> NetTransport::take_teardown(std::uint64_t group, int peer) {
  const std::lock_guard lock(mutex_);
  return std::exchange(groups_[group].peers[peer].teardown, std::nullopt);
}

bool NetTransport::was_absent_after(std::uint64_t group, int peer, int gone) {
  const std::lock_guard lock(mutex_);
  return groups_[group].peers[peer].absent_at > connections_.ended_at(gone);
}

std::optional<Signature> NetTransport::unread(std::uint64_t group, int peer) {
  const std::lock_guard lock(mutex_);
  for (const auto& [channel_set, channel] : groups_[group].peers[peer].channels) {
    if (channel.has_next() && !is_point_to_point(channel.first->cell.signature.collective()))
      return channel.first->cell.signature;
  }
  return std::nullopt;
}

Liveness NetTransport::liveness_of(int peer) {
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  connections_.check_keepalives(now);
  return connections_.liveness_of(peer, now);
}

std::string NetTransport::cause_of_death(int peer) {
  const std::lock_guard lock(mutex_);
  return connections_.cause_of_death(peer);
}

Evidence NetTransport::evidence_of(int peer) {
  const std::lock_guard lock(mutex_);
  return connections_.evidence_of(peer);
}

void NetTransport::survey(std::span<const int> peers, Clock::time_point deadline) {
  for (const int peer : peers) probe(no_group, peer);
  const auto is_undecided = [&](int peer) {
    if (liveness_of(peer) != Liveness::alive) return false;
    const std::lock_guard lock(mutex_);
    const NetPeer& net_peer = groups_[no_group].peers[peer];
    if (net_peer.probed) connections_.check_descriptors(peer, Clock::now() - net_peer.probed_at);
    return net_peer.probed || connections_.has_ended(peer);
  };
  while (std::ranges::any_of(peers, is_undecided) && Clock::now() < deadline) {
    check_interrupt();
    poll();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  const NoCancellation no_cancellation;
  const std::lock_guard lock(mutex_);
  for (const int peer : peers) connections_.report_losses(peer);
}

}  // namespace shoal::detail
