// What a transport offers to the engine: ordered messages between two ranks, with posted receives.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "call/signature.hpp"

namespace shoal::detail {

struct OutgoingMessage {
  Signature signature;
  std::span<const iovec> pieces;
  // The pieces stay as they are until `has_unread_send` is false, or until `withdraw`. Otherwise
  // they may change as soon as `send` returns.
  bool is_stable;
  int path;  // Which of a peer's connections to prefer.
};

struct ArrivedMessage {
  Signature signature;
  std::size_t bytes;
  // Valid until `take`. If the message has landed in the posted pieces, this is the first of them.
  const std::byte* payload;
  bool has_landed;
};

// One rank's end of a channel. No call waits. For one thread at a time, which may change.
class MessageChannel {
 public:
  // False if there is no room, and then nothing was sent.
  virtual bool send(const OutgoingMessage& message) = 0;
  // Whether a stable send is still being read, or any send would be lost if this process ended.
  virtual bool has_unread_send() = 0;
  // Says where the next message that has not been taken should land. It does so only if it has this
  // signature and exactly this length, and has not begun to arrive elsewhere. Lasts until `take`.
  virtual void post(Signature signature, std::span<const iovec> pieces) = 0;
  // The next message once it is whole, or null. With `polls`, it polls the network if need be.
  virtual const ArrivedMessage* peek(bool polls) = 0;
  virtual void take() = 0;

 protected:
  ~MessageChannel() = default;
};

// A rank's channels over one transport, for all of its groups. Peers are world ranks. Any thread
// may use it, and it rings the rank's doorbell whenever a message moves in the background.
class MessageTransport {
 public:
  virtual ~MessageTransport() = default;

  // The channel lasts until `retire`.
  virtual MessageChannel& channel(std::uint64_t group, int peer, int channel_set) = 0;
  // The group has failed. On return nothing writes to its posted pieces, and no peer will accept
  // what it reads from its stable sends from now on. It needs no help from the peers.
  virtual void withdraw(std::uint64_t group) = 0;
  virtual void retire(std::uint64_t group) = 0;
  virtual void poll() = 0;
  // A thread that has polled calls this before it sleeps.
  virtual void before_sleep() = 0;
  // The signature of a collective's message from the peer that has arrived and not been taken.
  virtual std::optional<Signature> unread(std::uint64_t group, int peer) = 0;
};

}  // namespace shoal::detail
