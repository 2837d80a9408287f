#include "transport/tcp/transport.hpp"

#include "transport/shm/control_block.hpp"

namespace shoal::detail {

static_assert(no_peer < 0, "it comes before every peer in the table");

TcpTransport::Member* TcpTransport::find(std::uint64_t group, int peer) {
  const std::lock_guard lock(mutex_);
  const auto found = members_.find({group, peer});
  return found != members_.end() ? &found->second : nullptr;
}

TcpTransport::Member& TcpTransport::add(std::uint64_t group, int peer) {
  const std::lock_guard lock(mutex_);
  return members_[{group, peer}];
}

void TcpTransport::remove(std::uint64_t group, int peer) {
  std::unique_lock lock(mutex_);
  auto member = members_.extract({group, peer});
  lock.unlock();
  if (!member) return;
  for (auto& [channel_set, channel] : member.mapped().channels) channel.detach();
}

int TcpTransport::peer_after(std::uint64_t group, int peer) {
  const std::lock_guard lock(mutex_);
  const auto found = members_.upper_bound({group, peer});
  return found != members_.end() && found->first.first == group ? found->first.second : no_peer;
}

TcpChannel& TcpTransport::channel_of(Member& member, std::uint64_t group, int peer,
                                     int channel_set) {
  return member.channels
      .try_emplace(channel_set, resources_, group, peer, channel_set, member.counts)
      .first->second;
}

MessageChannel& TcpTransport::channel(std::uint64_t group, int peer, int channel_set) {
  const PeerLock lock = resources_.connections.lock(peer);
  return channel_of(add(group, peer), group, peer, channel_set);
}

void TcpTransport::withdraw(std::uint64_t group) {
  for (int peer = no_peer; (peer = peer_after(group, peer)) != no_peer;) {
    const PeerLock lock = resources_.connections.lock(peer);
    Member* const member = find(group, peer);
    if (member == nullptr) continue;
    for (auto& [channel_set, channel] : member->channels) channel.withdraw();
  }
}

void TcpTransport::retire(std::uint64_t group) {
  for (int peer = no_peer; (peer = peer_after(group, peer)) != no_peer;) {
    const PeerLock lock = resources_.connections.lock(peer);
    remove(group, peer);
  }
}

std::optional<Signature> TcpTransport::unread(std::uint64_t group, int peer) {
  const PeerLock lock = resources_.connections.lock(peer);
  const Member* const member = find(group, peer);
  if (member == nullptr) return std::nullopt;
  for (const auto& [channel_set, channel] : member->channels) {
    const ArrivedMessage* const message = channel.next();
    if (message != nullptr && !is_point_to_point(message->signature.collective()))
      return message->signature;
  }
  return std::nullopt;
}

MessageCounts TcpTransport::messages_sent(std::uint64_t group, int peer) {
  const PeerLock lock = resources_.connections.lock(peer);
  const Member* const member = find(group, peer);
  return member != nullptr ? member->counts.sent : MessageCounts{};
}

MessageCounts TcpTransport::messages_arrived(std::uint64_t group, int peer) {
  const PeerLock lock = resources_.connections.lock(peer);
  const Member* const member = find(group, peer);
  return member != nullptr ? member->counts.arrived : MessageCounts{};
}

void TcpTransport::on_header(PeerConnection& connection, const Frame& frame) {
  const int peer = connection.peer;
  Member* member = find(frame.group, peer);
  if (member == nullptr) {
    if (frame.kind != Frame::Kind::data) return;
    // The record comes first, so that a `retire` which begins after the question finds it.
    member = &add(frame.group, peer);
    if (control_.is_too_late(frame.group, peer, frame.signature)) return remove(frame.group, peer);
  }
  channel_of(*member, frame.group, peer, frame.channel_set).on_header(connection, frame);
}

void TcpTransport::on_frame(PeerConnection& connection, const Frame& frame) {
  if (connection.channel != nullptr) return connection.channel->on_payload(connection, frame);
  // The group may have been destroyed while the payload arrived.
  if (frame.kind == Frame::Kind::data)
    control_.is_too_late(frame.group, connection.peer, frame.signature);
}

}  // namespace shoal::detail
