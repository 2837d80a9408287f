#include "transport/channels/send_buffers.hpp"

#include <algorithm>
#include <bit>

#include "base/processor.hpp"

namespace shoal::detail {
namespace {

// False if the ring is too small, or a peer has yet to read a message that is in the way.
bool make_room(StagingRing& ring, ChannelTable& channels, std::size_t bytes, std::size_t readers) {
  while (const StagingRing::PendingRead* oldest = ring.blocker(bytes, readers)) {
    if (!channels.delivered(oldest->peer, oldest->count)) return false;
    ring.drop_oldest();
  }
  return bytes <= ring.bytes();
}

}  // namespace

SendSlot SendBuffers::reserve(ChannelTable& channels, std::span<const int> peers, std::size_t bytes,
                              bool is_sendrecv) {
  if (is_sendrecv && bytes <= chunk_bytes_) {
    GroupTransport& transport = channels.transport();
    if (const Address address = take_ping_pong(transport, peers.front(), bytes))
      return {no_peer, Protocol::ping_pong, address, transport.segment().at(address)};
  }
  const SendSlot slot = stage(channels, peers, bytes, size_class_of(bytes));
  // A point-to-point send is promised room for a piece in every cell, which the small ring lacks.
  return slot.blocker != no_peer && has_ring_per_peer_ ? stage(channels, peers, bytes, 1) : slot;
}

// We have just read a ping-pong buffer, so its cache lines are ours. Those of a ring would be in
// the reader's cache, and each store would have to fetch one back.
Address SendBuffers::take_ping_pong(GroupTransport& transport, int peer, std::size_t bytes) {
  PingPongBuffers& buffers = ping_pong_[peer][size_class_of(bytes)];
  if (buffers.count > 0) return buffers.held[--buffers.count];
  if (buffers.has_allocated) return 0;
  buffers.has_allocated = true;
  return transport.allocate(bytes <= small_bytes ? small_bytes : chunk_bytes_);
}

Address SendBuffers::next_ping_pong(int peer, const Cell& incoming, std::size_t bytes) const {
  if (bytes > chunk_bytes_) return 0;
  if (incoming.protocol == Protocol::ping_pong) return incoming.location;
  const PingPongBuffers& buffers = ping_pong_[peer][size_class_of(bytes)];
  return buffers.count > 0 ? buffers.held[buffers.count - 1] : 0;
}

// A full ring holds two rounds: a rank must never wait for space that its own round has taken. But
// most rounds stage few messages, so a ring starts with room for four, and doubles when it is
// short.
bool SendBuffers::grow(StagingRing& ring, GroupTransport& transport, std::size_t bytes,
                       int size_class) const {
  constexpr std::size_t min_ring_bytes = std::size_t{32} << 10;
  const std::size_t readers = has_ring_per_peer_ ? 1 : std::bit_ceil(ping_pong_.size());
  const std::size_t round = size_class == 0 ? readers * small_bytes : round_bytes_;
  const std::size_t full = std::max(2 * std::bit_ceil(round), min_ring_bytes);
  if (ring.bytes() == full) return false;
  const std::size_t longest = std::max(size_class == 0 ? small_bytes : chunk_bytes_, bytes);
  const std::size_t wanted = std::max(2 * ring.bytes(), std::bit_ceil(4 * longest));
  const std::size_t size = has_ring_per_peer_ ? full : std::clamp(wanted, min_ring_bytes, full);
  ring.open(transport.allocate(size), size, readers * (SendFifo::cell_count + 1));
  return true;
}

SendSlot SendBuffers::stage(ChannelTable& channels, std::span<const int> peers, std::size_t bytes,
                            int size_class) {
  GroupTransport& transport = channels.transport();
  StagingRing& ring = ring_for(peers.front(), size_class);
  while (!make_room(ring, channels, bytes, peers.size())) {
    if (!grow(ring, transport, bytes, size_class))
      return {.blocker = ring.blocker(bytes, peers.size())->peer};
  }
  const Address address = ring.take(bytes);
  for (const int peer : peers) ring.add_reader(peer, channels[peer].sent() + 1);
  // The lines of a collective's small message are better claimed by `prepare_next`.
  const bool exclusive =
      peers.size() == 1 && (bytes > small_bytes || has_ring_per_peer_) && has_cache_domains();
  return {no_peer, exclusive ? Protocol::exclusive : Protocol::staged, address,
          transport.segment().at(address)};
}

void SendBuffers::prepare_next(ChannelTable& channels, int peer, std::size_t bytes,
                               Collective collective) {
  StagingRing& ring = ring_for(peer, size_class_of(bytes));
  std::byte* const next = channels.transport().segment().at(ring.next(bytes));
  if (!has_cache_domains()) {
    for (std::size_t at = 0; at < bytes; at += 64) prefetch_to_write(next + at);
    return;
  }
  // Only a store takes a line from another cache domain. It holds up later stores and fences, so
  // it pays only where this message was the rank's last.
  if (!has_root(collective) || collective == Collective::scatter) return;
  if (!make_room(ring, channels, bytes, 1)) return;
  channels.transport().wake_peers();
  claim_lines(next, bytes);
}

void SendBuffers::release(const Segment& segment, int peer, const Cell& incoming,
                          std::size_t bytes) {
  if (incoming.protocol == Protocol::ping_pong) {
    PingPongBuffers& buffers = ping_pong_[peer][size_class_of(bytes)];
    buffers.held.at(buffers.count++) = incoming.location;
  } else if (incoming.protocol == Protocol::exclusive) {
    claim_lines(segment.at(incoming.location), bytes);
  }
}

}  // namespace shoal::detail
