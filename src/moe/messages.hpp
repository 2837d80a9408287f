// Messages of any length, whose payload is computed where it is to be sent from. No call waits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "fused/workspace.hpp"

namespace shoal::detail {

// Two ranks have a channel for each hop, so that neither kind of message holds up the other.
enum class Hop : std::uint8_t {
  first,   // Between a token's own rank and its neighbour in the tree.
  second,  // Between a relay and another rank of its host.
};

// Writes a payload. It refers to a function object, and does not own it.
class PayloadWriter {
 public:
  template <class Write>
  PayloadWriter(const Write& write)
      : write_(&write),
        call_([](const void* each, std::byte* to) { (*static_cast<const Write*>(each))(to); }) {}
  void operator()(std::byte* to) const { call_(write_, to); }

 private:
  const void* write_;
  void (*call_)(const void*, std::byte*);
};

// What the engine's channels offer. A channel, and the memory behind all of a rank's channels for
// one hop, need have room for only one message.
class RowChannels {
 public:
  static constexpr int sent = -1;

  // Equal on all ranks.
  virtual std::size_t largest_message() const = 0;
  virtual bool is_remote(int peer) const = 0;
  // Sends to ranks of this host and returns `sent`. Or returns one that must first make room.
  virtual int multicast(Hop hop, std::span<const int> peers, std::size_t bytes,
                        PayloadWriter write) = 0;
  // To a remote rank. False if there is no room.
  virtual bool send(int peer, std::span<const std::byte> payload) = 0;
  // The next message, which has that length, or null. It is valid until `take`.
  virtual const std::byte* peek(Hop hop, int peer, std::size_t bytes) = 0;
  virtual void take(Hop hop, int peer, std::size_t bytes) = 0;

 protected:
  ~RowChannels() = default;
};

// Sends one message at a time, in fragments if it is too long for a channel.
class MessageSender {
 public:
  // Returns `RowChannels::sent`, or a peer to wait for before repeating the same call. `peers` is
  // one remote rank, or any of this host. `write` runs at most once for each of them.
  int send(RowChannels& channels, Hop hop, std::span<const int> peers, std::size_t bytes,
           PayloadWriter write);

 private:
  Workspace<std::byte> buffer_;
  bool is_buffered_ = false;
  std::size_t sent_bytes_ = 0;
};

// Receives one message at a time. Unless it comes in fragments, it is read where it arrived.
class MessageReceiver {
 public:
  // `bytes` is not 0.
  void expect(Hop hop, int peer, std::size_t bytes);
  // The whole message, or null.
  const std::byte* poll(RowChannels& channels);
  void release(RowChannels& channels) const;
  int peer() const { return peer_; }

 private:
  Hop hop_ = Hop::first;
  int peer_ = 0;
  std::size_t bytes_ = 0;
  std::size_t arrived_bytes_ = 0;
  const std::byte* message_ = nullptr;
  Workspace<std::byte> buffer_;
};

}  // namespace shoal::detail
