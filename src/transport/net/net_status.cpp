// The part of `NetTransport` that shares ranks' status, for the diagnosis of stalls and deaths.
#include <algorithm>
#include <climits>
#include <cstring>
#include <thread>

#include "base/interrupt.hpp"
#include "support/thread.hpp"
#include "transport/net/net_transport.hpp"

namespace shoal::detail {
namespace {

// No group has this id, but a live peer still answers a probe of it.
constexpr std::uint64_t no_group = 0;

}  // namespace

void NetTransport::on_status(PeerConnection& connection, const Frame& frame) {
  const std::byte* const payload = connection.control_payload.data();
  const std::lock_guard lock(mutex_);
  if (!groups_.contains(frame.group) && retired_.contains(frame.group)) return;
  NetPeer& net_peer = groups_[frame.group].peers[connection.peer];
  if (frame.kind == Frame::Kind::teardown) {
    std::memcpy(&net_peer.teardown.emplace(), payload, sizeof(Teardown));
    return;
  }
  net_peer.probed = false;
  if (frame.bytes == 0) net_peer.absent_at = net_peer.probed_at;
  // Snapshots may overtake each other, so one that shows a failure or an end is never replaced.
  std::unique_ptr<StatusSnapshot>& held = net_peer.snapshot;
  if (frame.bytes == 0 || (held && (held->failure_code != 0 || held->retired != 0))) return;
  if (!held) held = std::make_unique<StatusSnapshot>();
  std::memcpy(held.get(), payload, sizeof(StatusSnapshot));
}

// Two ranks that cannot reach each other must not both stay in the job. The first to say so stays,
// unless the other shares this rank's memory.
void NetTransport::on_lost_peer(int reporter, std::uint64_t rank) {
  if (evidence_of(reporter) == Evidence::presumed) return;
  const int named = static_cast<int>(std::min<std::uint64_t>(rank, INT_MAX));
  const int lost = is_remote(named) ? named : reporter;
  const PeerLock lock = connections_.lock(lost);
  connections_.presume_dead(lost, StreamState::reported);
}

void NetTransport::answer_probe(int peer, std::uint64_t group) {
  if (connections_.has_ended(peer)) return;
  {
    const PeerLock lock = connections_.lock(peer);
    if (group == no_group) connections_.report_losses(peer);
    const Teardown notice = teardown_.load();
    const Frame frame{.kind = Frame::Kind::teardown, .bytes = sizeof notice, .group = group};
    connections_.send_control(peer, frame, &notice);
  }
  send_snapshot(peer, group);
}

// The messages are counted last, so that they include all that the status implies.
std::optional<StatusSnapshot> NetTransport::snapshot_for(int peer, std::uint64_t group) {
  std::unique_lock lock(mutex_);
  const auto found = groups_.find(group);
  if (found != groups_.end() && found->second.control_block != nullptr) {
    StatusSnapshot snapshot = snapshot_of(*found->second.control_block);
    lock.unlock();
    snapshot.messages_sent = messages_->messages_sent(group, peer);
    lock.lock();
    // Otherwise it has just been retired, and the transport may have forgotten its counts.
    if (groups_.contains(group)) return snapshot;
  }
  if (retired_.contains(group)) return retired_.snapshot_for(group, peer);
  return std::nullopt;
}

void NetTransport::send_snapshot(int peer, std::uint64_t group) {
  const std::optional<StatusSnapshot> snapshot = snapshot_for(peer, group);
  Frame frame{.kind = Frame::Kind::snapshot, .group = group};
  if (snapshot) frame.bytes = sizeof(StatusSnapshot);
  const PeerLock lock = connections_.lock(peer);
  connections_.send_control(peer, frame, snapshot ? &*snapshot : nullptr);
}

// Needs the peer's lock. Throws if the answer cannot come for lack of a descriptor.
bool NetTransport::awaits_answer(std::uint64_t group, int peer) {
  const std::lock_guard lock(mutex_);
  const NetPeer& net_peer = groups_[group].peers[peer];
  if (net_peer.probed) connections_.check_descriptors(peer, Clock::now() - net_peer.probed_at);
  return net_peer.probed;
}

void NetTransport::probe(std::uint64_t group, int peer) {
  const NoCancellation no_cancellation;
  // No answer can be read until this is released.
  const PeerLock peer_lock = connections_.lock(peer);
  if (awaits_answer(group, peer)) return;
  const Clock::time_point now = Clock::now();
  connections_.send_control(peer, {.kind = Frame::Kind::probe, .group = group});
  const std::lock_guard lock(mutex_);
  NetPeer& net_peer = groups_[group].peers[peer];
  net_peer.probed_at = now;
  net_peer.probed = true;
}

void NetTransport::push_snapshot(const ControlBlock& control_block,
                                 std::span<const int> peers) try {
  const NoCancellation no_cancellation;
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
  std::unique_lock lock(mutex_);
  auto& peers = groups_[group].peers;
  const auto found = peers.find(peer);
  if (found == peers.end() || !found->second.snapshot) return nullptr;
  NetPeer& net_peer = found->second;
  const auto is_covered_by = [&](const MessageCounts& arrived) {
    return std::ranges::equal(arrived, net_peer.snapshot->messages_sent, std::greater_equal());
  };
  lock.unlock();
  const MessageCounts arrived = messages_->messages_arrived(group, peer);
  lock.lock();
  if (!is_covered_by(arrived)) {
    lock.unlock();
    // Do not wait for messages that a dead process may never deliver.
    if (liveness_of(peer) == Liveness::alive) return nullptr;
    lock.lock();
  }
  return std::move(net_peer.snapshot);
}

std::optional<Teardown> NetTransport::take_teardown(std::uint64_t group, int peer) {
  const std::lock_guard lock(mutex_);
  return std::exchange(groups_[group].peers[peer].teardown, std::nullopt);
}

bool NetTransport::was_absent_after(std::uint64_t group, int peer, int gone) {
  const PeerLock peer_lock = connections_.lock(gone);
  const std::lock_guard lock(mutex_);
  return groups_[group].peers[peer].absent_at > connections_.ended_at(gone);
}

Liveness NetTransport::liveness_of(int peer) {
  const NoCancellation no_cancellation;
  const Clock::time_point now = Clock::now();
  connections_.check_keepalives(now);
  const Liveness liveness = connections_.liveness_of(peer, now);
  handle_deferred_frames();
  if (liveness != Liveness::alive) messages_->on_peer_ended(peer);
  return liveness;
}

std::string NetTransport::cause_of_death(int peer) {
  const PeerLock lock = connections_.lock(peer);
  return connections_.cause_of_death(peer);
}

Evidence NetTransport::evidence_of(int peer) {
  const PeerLock lock = connections_.lock(peer);
  return connections_.evidence_of(peer);
}

void NetTransport::survey(std::span<const int> peers, Clock::time_point deadline) {
  for (const int peer : peers) probe(no_group, peer);
  const auto is_undecided = [&](int peer) {
    if (liveness_of(peer) != Liveness::alive) return false;
    const PeerLock lock = connections_.lock(peer);
    return awaits_answer(no_group, peer) || connections_.has_ended(peer);
  };
  // The losses that a peer reports with its answer may be handled later than that, and they make
  // other peers undecided again.
  const auto is_finished = [&] {
    return std::ranges::none_of(peers, is_undecided) && unhandled_frames_ == 0 &&
           std::ranges::none_of(peers, is_undecided);
  };
  while (!is_finished() && Clock::now() < deadline) {
    check_interrupt();
    poll();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  const NoCancellation no_cancellation;
  for (const int peer : peers) {
    const PeerLock lock = connections_.lock(peer);
    connections_.report_losses(peer);
  }
}

}  // namespace shoal::detail
