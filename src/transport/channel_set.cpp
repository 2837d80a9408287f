#include "transport/channel_set.hpp"

namespace shoal::detail {

SendSlot ChannelSet::reserve(std::span<const int> peers, const Message& message) {
  const SendSlot slot = zero_copy_slot(transport(), message.zero_copy, message.bytes);
  if (!is_zero_copy(slot.protocol))
    return buffers_.reserve(channels_, peers, message.bytes, message.is_sendrecv);
  for (const int peer : peers) last_zero_copy_[peer] = channels_[peer].sent() + 1;
  may_have_unread_sends_ = true;
  return slot;
}

std::byte* ChannelSet::block_for(int peer, const Message& reply) const {
  if (!channels_[peer].is_connected() || reply.bytes <= Cell::inline_bytes ||
      is_zero_copy(zero_copy_slot(transport(), reply.zero_copy, reply.bytes).protocol)) {
    return nullptr;
  }
  const Address buffer = buffers_.next_ping_pong(peer, channels_[peer].next(), reply.bytes);
  return buffer != 0 ? transport().segment().at(buffer) : nullptr;
}

int ChannelSet::send_remote(int peer, int path, Signature signature, std::span<iovec> pieces) {
  may_have_unread_sends_ = true;
  return transport().net()->send(channels_.remote(peer), path, signature, pieces) ? no_peer : peer;
}

bool ChannelSet::has_unread_send(int peer) {
  return channels_.has_used_remote(peer) ? !transport().net()->has_flushed(channels_.remote(peer))
                                         : !channels_.delivered(peer, last_zero_copy_[peer]);
}

int ChannelSet::find_pending_reader() {
  for (int peer = 0; peer < transport().size(); ++peer) {
    if (has_unread_send(peer)) return peer;
  }
  may_have_unread_sends_ = false;
  return no_peer;
}

const Cell* ChannelSet::peek_unconnected(int peer) {
  if (!transport().is_remote(peer)) return channels_.connect(peer) ? peek(peer) : nullptr;
  // Point-to-point calls peek at every peer, so they poll the network once for all.
  return transport().net()->peek(channels_.remote(peer), channels_.number() < point_to_point_set);
}

const std::byte* ChannelSet::locate(int peer, const Cell& cell) const {
  const Segment& segment = transport().segment();
  switch (cell.protocol) {
    case Protocol::network:
    case Protocol::direct: return reinterpret_cast<const std::byte*>(cell.location);
    case Protocol::direct_heap: return segment.heap(transport().world_rank(peer)).at(cell.location);
    default: return segment.at(cell.location);
  }
}

}  // namespace shoal::detail
