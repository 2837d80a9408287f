// A channel set's channels through shared memory. It picks each message's protocol, and leaves the
// work to the other parts in this folder.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "transport/channel.hpp"
#include "transport/channels/channel_table.hpp"
#include "transport/channels/send_buffers.hpp"
#include "transport/channels/zero_copy.hpp"

namespace shoal::detail {

// Memory is taken on first need. No call waits. For one thread at a time.
class ShmChannels {
 public:
  // `round_bytes` bounds the total of one round's messages. A sendrecv of up to `chunk_bytes` can
  // use a ping-pong buffer.
  ShmChannels(GroupTransport& transport, int number, std::size_t chunk_bytes,
              std::size_t round_bytes)
      : channels_(transport, number),
        buffers_(transport.size(), number == point_to_point_set, chunk_bytes, round_bytes),
        last_zero_copy_(transport.size()) {}

  GroupTransport& transport() const { return channels_.transport(); }
  // Raises `round_bytes` for good.
  void allow_rounds_of(std::size_t bytes) { buffers_.allow_rounds_of(bytes); }

  // Sends one copy to all of `peers`, and returns `no_peer`. Or sends to none, and returns a peer
  // that must first make room. `fill` copies the pieces to the address given to it.
  template <class Fill>
  int multicast(std::span<const int> peers, const OutgoingMessage& message, Fill fill);
  // A peer that has yet to read a zero-copy send, or `no_peer`.
  int pending_reader() { return may_have_unread_sends_ ? find_pending_reader() : no_peer; }
  // The buffer that `multicast` will fill for the sendrecv `reply` once the peeked message is
  // taken, or null if that is not known. The peeked message has the same length, and may lie there.
  std::byte* block_for(int peer, const OutgoingMessage& reply) const;

  struct DirectReadGuard : ZeroCopyRead {
    DirectReadGuard(const ShmChannels& set, std::span<const int> peers)
        : ZeroCopyRead(set.channels_, peers) {}
  };

 private:
  friend class ShmChannel;

  // Where readers may fetch the payload in place, or null.
  static const std::byte* zero_copy_source(const OutgoingMessage& message) {
    const bool may = message.is_stable && message.pieces.size() == 1;
    return may ? static_cast<const std::byte*>(message.pieces[0].iov_base) : nullptr;
  }
  void publish(int peer, Protocol protocol, Signature signature) {
    channels_[peer].post(protocol, signature);
    transport().wake_later(peer);
  }
  SendSlot reserve(std::span<const int> peers, std::size_t bytes, const std::byte* zero_copy,
                   bool is_sendrecv);
  bool has_unread_send(int peer) { return !channels_.delivered(peer, last_zero_copy_[peer]); }
  int find_pending_reader();
  const std::byte* locate(int peer, const Cell& cell) const;

  ChannelTable channels_;
  bool may_have_unread_sends_ = false;
  SendBuffers buffers_;
  std::vector<std::uint64_t> last_zero_copy_;  // By peer: that message's number in the channel.
};

// One peer's channel. It has no state of its own, so one is made for each use, and its calls are
// inlined. A cell does not give its payload's length, so the reader says what `bytes` it expects.
class ShmChannel final : public MessageChannel {
 public:
  ShmChannel(ShmChannels& set, int peer, std::size_t bytes) : set_(set), peer_(peer) {
    message_.bytes = bytes;
  }

  [[gnu::always_inline]] bool send(const OutgoingMessage& message) override {
    const int peer = peer_;
    const auto fill = [&](std::byte* to) {
      for (const iovec& piece : message.pieces) {
        if (piece.iov_len != 0) std::memcpy(to, piece.iov_base, piece.iov_len);
        to += piece.iov_len;
      }
    };
    return set_.multicast({&peer, 1}, message, fill) == no_peer;
  }
  bool has_unread_send() override { return set_.has_unread_send(peer_); }
  // Nothing lands: the reader's one copy is straight out of the sender's memory.
  void post(Signature /*signature*/, std::span<const iovec> /*pieces*/) override {}

  [[gnu::always_inline]] const ArrivedMessage* peek(bool /*polls*/) override {
    const Channel& channel = set_.channels_[peer_];
    if (!channel.is_connected()) [[unlikely]] {
      if (!set_.channels_.connect(peer_)) return nullptr;
    }
    channel.expect(message_.bytes);
    if (!channel.has_arrived()) return nullptr;
    const Cell& cell = channel.next();
    message_.signature = cell.signature;
    const Protocol protocol = cell.protocol;
    message_.payload = protocol == Protocol::inlined ? cell.payload : set_.locate(peer_, cell);
    message_.is_revocable = is_zero_copy(protocol);
    return &message_;
  }
  [[gnu::always_inline]] void take() override {
    Channel& channel = set_.channels_[peer_];
    if (channel.next().protocol != Protocol::inlined)
      set_.buffers_.release(set_.transport().segment(), peer_, channel.next(), message_.bytes);
    channel.take();
    set_.transport().wake_later(peer_);
  }

 private:
  ShmChannels& set_;
  int peer_;
  ArrivedMessage message_;
};

template <class Fill>
[[gnu::always_inline]] inline int ShmChannels::multicast(std::span<const int> peers,
                                                         const OutgoingMessage& message,
                                                         Fill fill) {
  for (const int peer : peers) {
    if (!channels_.has_room(peer)) return peer;
  }
  const std::size_t bytes = bytes_in_pieces(message.pieces);
  if (bytes <= Cell::inline_bytes) {
    for (const int peer : peers) {
      fill(channels_[peer].draft().payload);
      publish(peer, Protocol::inlined, message.signature);
    }
    return no_peer;
  }
  const SendSlot slot = reserve(peers, bytes, zero_copy_source(message), message.is_sendrecv);
  if (slot.blocker != no_peer) return slot.blocker;
  if (slot.space != nullptr) fill(slot.space);
  for (const int peer : peers) {
    channels_[peer].draft().location = slot.location;
    publish(peer, slot.protocol, message.signature);
  }
  if (slot.protocol == Protocol::staged && bytes <= SendBuffers::small_bytes)
    buffers_.prepare_next(channels_, peers.front(), bytes, message.signature.collective());
  return no_peer;
}

}  // namespace shoal::detail
