#include "transport/channels/shm_channels.hpp"

namespace shoal::detail {

SendSlot ShmChannels::reserve(std::span<const int> peers, std::size_t bytes,
                              const std::byte* zero_copy, bool is_sendrecv) {
  const SendSlot slot = zero_copy_slot(transport(), zero_copy, bytes);
  if (!is_zero_copy(slot.protocol)) return buffers_.reserve(channels_, peers, bytes, is_sendrecv);
  for (const int peer : peers) last_zero_copy_[peer] = channels_[peer].sent() + 1;
  may_have_unread_sends_ = true;
  return slot;
}

std::byte* ShmChannels::block_for(int peer, const OutgoingMessage& reply) const {
  const std::size_t bytes = bytes_in_pieces(reply.pieces);
  if (!channels_[peer].is_connected() || bytes <= Cell::inline_bytes ||
      is_zero_copy(zero_copy_slot(transport(), zero_copy_source(reply), bytes).protocol)) {
    return nullptr;
  }
  const Address buffer = buffers_.next_ping_pong(peer, channels_[peer].next(), bytes);
  return buffer != 0 ? transport().segment().at(buffer) : nullptr;
}

int ShmChannels::find_pending_reader() {
  for (int peer = 0; peer < transport().size(); ++peer) {
    if (has_unread_send(peer)) return peer;
  }
  may_have_unread_sends_ = false;
  return no_peer;
}

const std::byte* ShmChannels::locate(int peer, const Cell& cell) const {
  const Segment& segment = transport().segment();
  switch (cell.protocol) {
    case Protocol::direct: return reinterpret_cast<const std::byte*>(cell.location);
    case Protocol::direct_heap: return segment.heap(transport().world_rank(peer)).at(cell.location);
    default: return segment.at(cell.location);
  }
}

}  // namespace shoal::detail
