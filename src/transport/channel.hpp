// What a transport offers to the engine: ordered messages between two ranks, with posted receives.
// Shared memory, TCP and UCX each implement `MessageChannel`.
#pragma once

#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "call/signature.hpp"
#include "transport/channel_ids.hpp"

namespace shoal::detail {

constexpr std::size_t bytes_in_pieces(std::span<const iovec> pieces) {
  std::size_t bytes = 0;
  for (const iovec& piece : pieces) bytes += piece.iov_len;
  return bytes;
}

struct OutgoingMessage {
  Signature signature;
  std::span<const iovec> pieces;  // The array itself may change as soon as `send` returns.
  // The pieces stay as they are until the receiver has the message, until `has_unread_send` is
  // false, or until `withdraw`. Otherwise they may change as soon as `send` returns.
  bool is_stable = false;
  int path = 0;              // Which of a peer's connections to prefer.
  bool is_sendrecv = false;  // It has one reader, which sends a message back in the same round.
};

struct ArrivedMessage {
  Signature signature{};
  std::size_t bytes = 0;
  // Valid until `take`. If the message has landed in the posted pieces, this is the first of them.
  const std::byte* payload = nullptr;
  bool has_landed = false;
  // The payload lies in the sender's own buffer, so it must be read under a `ZeroCopyRead`.
  bool is_revocable = false;
};

// One rank's end of a channel. No call waits. For one thread at a time, which may change.
class MessageChannel {
 public:
  // False if there is no room, and then nothing was sent.
  virtual bool send(const OutgoingMessage& message) = 0;
  // Whether a stable send is still being read, or any send would be lost if this process ended.
  virtual bool has_unread_send() = 0;
  // Says where the next message that has not been taken may land. It does so only if it has this
  // signature and exactly this length, and need not if it has begun to arrive elsewhere. It lasts
  // until `take`, and is made at most once until then. The array is copied.
  virtual void post(Signature signature, std::span<const iovec> pieces) = 0;
  // The next message once it is whole, or null. With `polls`, it polls the network if need be.
  virtual const ArrivedMessage* peek(bool polls) = 0;
  virtual void take() = 0;

 protected:
  ~MessageChannel() = default;
};

// A group's messages from one rank to another, counted for each of the transport's queues that
// keep their order: connections for TCP, or channel sets.
using MessageCounts = std::array<std::uint64_t, max_channel_sets>;

// What a `MessageTransport` gets from the rank's `NetTransport`. Any thread may call these, also
// under the transport's own locks: they never wait for a peer, and never call the transport.
class ControlPlane {
 public:
  static constexpr std::size_t largest_blob = std::size_t{64} << 10;

  // Hands the bytes to the peer's `on_blob`, in order and over an authenticated connection, unless
  // the peer has ended. Throws if no descriptor is free to dial it.
  virtual void send_blob(int peer, std::span<const std::byte> blob) = 0;
  // Whether the peer is known or presumed to have ended. What it sent may still be arriving.
  virtual bool has_ended(int peer) const = 0;
  // The transport cannot reach the peer, or has lost messages. Both then presume the other dead.
  virtual void report_unreachable(int peer) = 0;
  // Asked about a message for a group of which the transport has no record. If true, this rank has
  // destroyed the group, and the message must be dropped. It turns true before `retire`, so ask it
  // under the lock that guards the making of that record.
  virtual bool is_too_late(std::uint64_t group, int peer, Signature signature) = 0;

 protected:
  ~ControlPlane() = default;
};

// A rank's channels over one network transport, for all of its groups. Peers are world ranks. Any
// thread may use it, and it rings the rank's doorbell whenever a message moves in the background.
// `NetTransport` calls it with no lock held.
class MessageTransport {
 public:
  virtual ~MessageTransport() = default;

  // The channel lasts until `retire`.
  virtual MessageChannel& channel(std::uint64_t group, int peer, int channel_set) = 0;
  // The group has failed. On return nothing writes to its posted pieces, and no peer will accept
  // what it reads from its stable sends from now on. It needs no help from the peers, and must not
  // throw.
  virtual void withdraw(std::uint64_t group) = 0;
  virtual void retire(std::uint64_t group) = 0;
  virtual void poll() = 0;
  // A thread that has polled calls this before it sleeps.
  virtual void before_sleep() = 0;
  // The signature of a collective's message from the peer that has arrived and not been taken.
  virtual std::optional<Signature> unread(std::uint64_t group, int peer) = 0;

  // A peer's status is believed only once its `messages_sent` have arrived here, so count as sent
  // only what will arrive without this rank's calls. Both are zero for an unknown group.
  virtual MessageCounts messages_sent(std::uint64_t group, int peer) = 0;
  virtual MessageCounts messages_arrived(std::uint64_t group, int peer) = 0;
  // Payload bytes that the transport itself has copied in user space, in either direction.
  virtual std::uint64_t copied_bytes() const = 0;

  // The rest matters only to a transport that has connections of its own.
  virtual void on_blob(int /*peer*/, std::span<const std::byte> /*blob*/) {}
  // Comes before any caller learns of the peer's end, and may come again. Take in what has arrived
  // from it, and stop waiting for it.
  virtual void on_peer_ended(int /*peer*/) {}
  // The rank is leaving. This is called until it returns true or the timeout ends, and before the
  // close notices go out. It never waits, and says whether all completed calls' data has arrived.
  virtual bool flush() { return true; }
  // The rank has left. Other threads may still call, but nothing need move any more.
  virtual void stop() {}
};

}  // namespace shoal::detail
