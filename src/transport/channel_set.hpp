// What the engine sends and receives through: one channel to each member of a group. It picks each
// message's protocol, and leaves the work to the parts in channels/ or to the network.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "transport/channels/channel_table.hpp"
#include "transport/channels/send_buffers.hpp"
#include "transport/channels/zero_copy.hpp"

namespace shoal::detail {

struct Message {
  Signature signature;
  std::size_t bytes;
  // The payload, if readers may fetch it in place until `pending_reader` gives `no_peer`. Or null.
  const std::byte* zero_copy;
  // The message has one reader, which sends a message back in the same round.
  bool is_sendrecv;
};

// Shared memory is taken on first need. No call waits. For one thread at a time.
class ChannelSet {
 public:
  // `round_bytes` bounds the total of one round's messages. A sendrecv of up to `chunk_bytes` can
  // use a ping-pong buffer.
  ChannelSet(GroupTransport& transport, int number, std::size_t chunk_bytes,
             std::size_t round_bytes)
      : channels_(transport, number),
        buffers_(transport.size(), number == point_to_point_set, chunk_bytes, round_bytes),
        last_zero_copy_(transport.size()) {}

  // Sends to all of `peers`, none of them remote, and returns `no_peer`. Or sends to none, and
  // returns a peer that must first make room. `fill` writes the payload to the address given to it.
  template <class Fill>
  int send(std::span<const int> peers, const Message& message, Fill fill);
  // Likewise to a remote peer, over a path below `max_paths`. `pieces[0]` is kept for the header.
  int send_remote(int peer, int path, Signature signature, std::span<iovec> pieces);
  // Whether the peer has yet to read a zero-copy send, or its message has yet to leave the process.
  bool has_unread_send(int peer);
  // A peer for which `has_unread_send` holds, or `no_peer`.
  int pending_reader() { return may_have_unread_sends_ ? find_pending_reader() : no_peer; }

  // The next message from `peer`, or null.
  const Cell* peek(int peer) {
    Channel& channel = channels_[peer];
    if (!channel.is_connected()) [[unlikely]]
      return peek_unconnected(peer);
    return channel.has_arrived() ? &channel.next() : nullptr;
  }
  // Likewise, but it prefetches for a message of `bytes`.
  const Cell* peek(int peer, std::size_t bytes) {
    channels_[peer].expect(bytes);
    return peek(peer);
  }
  // If the cell's protocol is zero-copy, read the payload only under a `DirectReadGuard`.
  const std::byte* payload(int peer, const Cell& cell) const {
    return cell.protocol == Protocol::inlined ? cell.payload : locate(peer, cell);
  }
  // The buffer that `send` will fill for the sendrecv `reply` once the peeked message is taken, or
  // null if that is not known. The peeked message has the same length, and may lie in that buffer.
  std::byte* block_for(int peer, const Message& reply) const;
  // Consumes the message that `peek` gave.
  [[gnu::always_inline]] void take(int peer, std::size_t bytes) {
    Channel& channel = channels_[peer];
    if (!channel.is_connected()) [[unlikely]]
      return transport().net()->take(channels_.remote(peer));
    if (channel.next().protocol != Protocol::inlined)
      buffers_.release(transport().segment(), peer, channel.next(), bytes);
    channel.take();
    transport().wake_later(peer);
  }

  struct DirectReadGuard : ZeroCopyRead {
    DirectReadGuard(const ChannelSet& set, std::span<const int> peers)
        : ZeroCopyRead(set.channels_, peers) {}
  };

 private:
  GroupTransport& transport() const { return channels_.transport(); }
  void post(int peer, Protocol protocol, Signature signature) {
    channels_[peer].post(protocol, signature);
    transport().wake_later(peer);
  }
  SendSlot reserve(std::span<const int> peers, const Message& message);
  const Cell* peek_unconnected(int peer);
  int find_pending_reader();
  const std::byte* locate(int peer, const Cell& cell) const;

  ChannelTable channels_;
  bool may_have_unread_sends_ = false;
  SendBuffers buffers_;
  std::vector<std::uint64_t> last_zero_copy_;  // By peer: that message's number in the channel.
};

template <class Fill>
[[gnu::always_inline]] inline int ChannelSet::send(std::span<const int> peers,
                                                   const Message& message, Fill fill) {
  for (const int peer : peers) {
    if (!channels_.has_room(peer)) return peer;
  }
  if (message.bytes <= Cell::inline_bytes) {
    for (const int peer : peers) {
      fill(channels_[peer].draft().payload);
      post(peer, Protocol::inlined, message.signature);
    }
    return no_peer;
  }
  const SendSlot slot = reserve(peers, message);
  if (slot.blocker != no_peer) return slot.blocker;
  if (slot.space != nullptr) fill(slot.space);
  for (const int peer : peers) {
    channels_[peer].draft().location = slot.location;
    post(peer, slot.protocol, message.signature);
  }
  if (slot.protocol == Protocol::staged && message.bytes <= SendBuffers::small_bytes)
    buffers_.prefetch_next(transport().segment(), peers.front(), message.bytes);
  return no_peer;
}

}  // namespace shoal::detail
