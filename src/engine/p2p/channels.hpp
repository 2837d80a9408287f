// What a group's `Sender` and `Receiver` share: their protocol, their channels, and the list of
// open requests with each peer.
//
// As in MPI, a small message is sent eagerly, and the receiver buffers it if no receive is open.
// Credit bounds that memory. Any other message takes a rendezvous: the sender offers its header,
// and sends the payload once a receive has accepted. So a receiver can always drain its channel,
// and no message holds up those behind it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory_resource>
#include <optional>
#include <vector>

#include "engine/progress/task.hpp"
#include "kernels/kernels.hpp"
#include "transport/channel_set.hpp"

namespace shoal::detail {

// What a fragment holds. For the first two, the signature has the message's type and count. For the
// others, its count is the message's number, which both ends know by counting, or the total credit.
enum class FragmentKind : std::uint8_t {
  eager,       // Part of a small message.
  offer,       // The header of a rendezvous: a request to send.
  payload,     // Part of a message that was accepted.
  withdrawal,  // The send was cancelled, after its offer or some of its eager fragments.
  // From the receiver, in a channel of their own:
  acceptance,
  credit,
};

inline constexpr std::size_t max_eager_bytes = std::size_t{64} << 10;
// A receiver returns credit in steps of this, so a sender can always count on 4 MiB of the whole.
inline constexpr std::uint64_t credit_step = std::uint64_t{1} << 20;
inline constexpr std::uint64_t eager_credit = 5 * credit_step + max_eager_bytes;
constexpr std::uint64_t credit_for_eager(std::size_t bytes) { return bytes + 128; }
// For each peer in one `advance`, so that none can keep the others waiting.
inline constexpr unsigned fragments_per_poll = SendFifo::cell_count;

inline FragmentKind kind_of_fragment(Signature signature) {
  return static_cast<FragmentKind>(signature.algorithm());
}
inline std::size_t message_bytes(Signature header) {
  return header.count() * size_of(header.type());
}
inline Signature header_of(const Request& request, FragmentKind kind = FragmentKind::eager) {
  return request.checked.signature.with_tag(static_cast<std::uint32_t>(request.call->tag),
                                            static_cast<int>(kind));
}
constexpr Signature numbered(FragmentKind kind, std::uint64_t number, int tag = 0) {
  return Signature::of(Collective::send, DataType::uint8, Reduce::sum, 0, number)
      .with_tag(static_cast<std::uint32_t>(tag), static_cast<int>(kind));
}

// No method waits. For one thread at a time.
class TransferChannels {
 public:
  using OpenRequests = LinkedRequests<&Request::in_open>;

  TransferChannels(GroupTransport& transport, const Kernels& kernels);

  GroupTransport& transport() const { return transport_; }
  // For the nodes of look-up tables, so that a repeated call allocates nothing.
  std::pmr::memory_resource* pool() { return &pool_; }

  // The length of a message's next fragment, when `left` bytes of it remain.
  std::size_t fragment_bytes(int peer, std::size_t left) const;
  // Both are false if the channel is full. With `zero_copy`, the peer may read `bytes` directly.
  bool send(int peer, Signature signature, std::span<const std::byte> bytes = {},
            bool zero_copy = false) {
    return send(data_, peer, signature, bytes, zero_copy);
  }
  bool reply(int peer, Signature signature) { return send(replies_, peer, signature, {}, false); }
  // Whether the peer has read our zero-copy sends, or a remote peer's data has left this process.
  bool has_released(int peer) {
    return data_.with(peer, 0, [](auto& channel) { return !channel.has_unread_send(); });
  }

  // Lets the peer's next fragment land in `to`, if it has that signature. It lasts until `take`.
  void post(int peer, Signature signature, std::span<std::byte> to);
  std::optional<Signature> peek(int peer) { return peek(data_, peer); }
  // Consumes the fragment that `peek` gave, and leaves it in `to`. Throws if the sender has failed.
  void take(int peer, std::span<std::byte> to = {});
  std::optional<Signature> take_reply(int peer);

  // A request is open under its `peer`, which may be `any_source`, until it has ended.
  void open(Request& request, int peer);
  void move(Request& request, int peer);
  // After either of these, the request may be gone.
  void complete(Request& request, CompletionList& completions);
  void fail(Request& request, const std::exception_ptr& error, CompletionList& completions);
  const OpenRequests& open_with(int peer) const { return open_[peer + 1]; }
  std::size_t open_count() const { return open_count_; }

  // Grows with any progress with that peer. For `any_source`, it is the sum over all peers.
  std::uint64_t steps_with(int peer) const { return steps_[peer + 1]; }

 private:
  bool send(ChannelSet& channels, int peer, Signature signature, std::span<const std::byte> bytes,
            bool zero_copy);
  // `PointToPoint` peeks at every peer, so it polls the network once for all.
  static std::optional<Signature> peek(ChannelSet& channels, int peer) {
    return channels.with(peer, 0, [](auto& channel) {
      const ArrivedMessage* message = channel.peek(/*polls=*/false);
      return message != nullptr ? std::optional(message->signature) : std::nullopt;
    });
  }
  void close(Request& request);
  void count_step(int peer) {
    ++steps_[peer + 1];
    ++steps_[any_source + 1];
  }

  GroupTransport& transport_;
  const Kernels& kernels_;
  ChannelSet data_;
  ChannelSet replies_;
  std::vector<std::uint8_t> is_posted_;  // By peer.
  std::vector<OpenRequests> open_;
  std::size_t open_count_ = 0;
  std::vector<std::uint64_t> steps_;
  std::pmr::unsynchronized_pool_resource pool_;
};

}  // namespace shoal::detail
