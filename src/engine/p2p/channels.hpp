// What the sending and the receiving half of a group's point-to-point calls share: the protocol
// between them, their channels, and the record of which requests are open with which peer.
//
// A small message is sent at once (eagerly), and the receiver buffers it if no receive wants it.
// Credit bounds that memory. Any other message takes a rendezvous: the sender offers its header,
// and sends the payload once a receive has accepted. So a receiver can always empty its channel,
// and no message holds up those behind it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory_resource>
#include <vector>

#include "engine/progress/task.hpp"
#include "kernels/kernels.hpp"
#include "transport/channel_set.hpp"

namespace shoal::detail {

// What a cell holds. The first two bear the message's type and count. The others bear a number in
// place of the count: that of the message, which both ends know by counting, or of all credit.
enum class Piece : std::uint8_t {
  eager,       // Some of a small message.
  offer,       // The header of a message.
  payload,     // Some of a message that was accepted.
  withdrawal,  // The send was cancelled, after its offer or some of its eager pieces.
  // From the receiver, in a channel of their own:
  acceptance,
  credit,
};

inline constexpr std::size_t largest_eager = std::size_t{64} << 10;
// A receiver returns credit in steps of this, so 4 MiB of the whole is always at a sender's
// disposal.
inline constexpr std::uint64_t credit_step = std::uint64_t{1} << 20;
inline constexpr std::uint64_t eager_credit = 5 * credit_step + largest_eager;
constexpr std::uint64_t credit_for_eager(std::size_t bytes) { return bytes + 128; }
// For each peer in one turn, so that none can keep the others waiting.
inline constexpr unsigned pieces_in_a_turn = Port::cell_count;

inline Piece piece_of(Signature signature) { return static_cast<Piece>(signature.algorithm()); }
inline std::size_t message_bytes(Signature header) {
  return header.count() * size_of(header.type());
}
inline Signature header_of(const Request& request, Piece piece = Piece::eager) {
  return request.checked.signature.with_tag(static_cast<std::uint32_t>(request.call->tag),
                                            static_cast<int>(piece));
}
constexpr Signature numbered(Piece piece, std::uint64_t number, int tag = 0) {
  return Signature::of(Collective::send, DataType::uint8, Reduce::sum, 0, number)
      .with_tag(static_cast<std::uint32_t>(tag), static_cast<int>(piece));
}

// No call waits. For one thread at a time.
class TransferChannels {
 public:
  using OpenRequests = LinkedRequests<&Request::in_open>;

  TransferChannels(GroupTransport& transport, const Kernels& kernels);

  GroupTransport& transport() const { return transport_; }
  // For the nodes of look-up tables, so that a repeated call allocates nothing.
  std::pmr::memory_resource* pool() { return &pool_; }

  // The length of a message's next piece, when `left` bytes of it remain.
  std::size_t piece_bytes(int peer, std::size_t left) const;
  // These two are false if there is no room. With `lends`, the peer may read the bytes in place.
  bool send(int peer, Signature signature, std::span<const std::byte> bytes = {},
            bool lends = false);
  bool reply(int peer, Signature signature);
  // Whether what was lent has been read, and what goes to another host has left this process.
  bool has_released(int peer) { return !data_.has_unread_send(peer); }

  const Cell* peek(int peer) { return data_.peek(peer); }
  // Copies out the piece that `peek` gave, and frees its cell. Throws if the sender has failed.
  void take(int peer, std::span<std::byte> to = {});
  std::optional<Signature> take_reply(int peer);

  // A request is open under its `peer`, which may be `any_source`, until it has ended.
  void open(Request& request, int peer);
  void move(Request& request, int peer);
  // After either the request may be gone.
  void complete(Request& request, CompletionList& completions);
  void fail(Request& request, const std::exception_ptr& error, CompletionList& completions);
  const OpenRequests& open_with(int peer) const { return open_[peer + 1]; }
  std::size_t open_count() const { return open_count_; }

  // These grow whenever anything moves. That of `any_source` is their sum.
  std::uint64_t steps_with(int peer) const { return steps_[peer + 1]; }

 private:
  bool post(ChannelSet& lane, int peer, Signature signature, std::span<const std::byte> bytes,
            bool lends);
  void close(Request& request);
  void count_step(int peer) {
    ++steps_[peer + 1];
    ++steps_[any_source + 1];
  }

  GroupTransport& transport_;
  const Kernels& kernels_;
  ChannelSet data_;
  ChannelSet replies_;
  std::vector<OpenRequests> open_;
  std::size_t open_count_ = 0;
  std::vector<std::uint64_t> steps_;
  std::pmr::unsynchronized_pool_resource pool_;
};

}  // namespace shoal::detail
