// A rank's channels to the members of a group, and the choice of protocol for each message.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "transport/group_transport.hpp"
#include "transport/shm/channel.hpp"
#include "transport/shm/staging.hpp"

namespace shoal::detail {

struct Message {
  Signature signature;
  std::size_t bytes;
  // The payload, if the readers may fetch it from where it lies until `pending_reader` is nobody.
  const std::byte* zero_copy;
  // The one reader sends a message back in the same round.
  bool is_sendrecv;
};

// Thrown on meeting a peer that cannot go on. The posts say why.
struct PeerFailed {};

// All memory is taken on first need. No call waits. For one thread at a time.
class ChannelSet {
 public:
  // A message holds up to `round_bytes`, and so do all of one round together. Where a message goes
  // to a single peer in an exchange, it holds up to `chunk_bytes` to be shuttled.
  ChannelSet(GroupTransport& transport, int number, std::size_t chunk_bytes,
             std::size_t round_bytes)
      : transport_(transport),
        number_(number),
        chunk_bytes_(chunk_bytes),
        round_bytes_(round_bytes),
        links_(transport.size()),
        rings_(number == point_to_point_set ? transport.size() : 1) {}

  // Sends to all of `peers`, none of them remote, and returns `no_peer`, or to none and returns who
  // must first make room. `fill` writes the payload to the address that it is given.
  template <class Fill>
  int send(std::span<const int> peers, const Message& message, Fill fill);
  // Likewise to a remote peer, over a path as in `max_paths`. `pieces[0]` is for the header.
  int send_remote(int peer, int path, Signature signature, std::span<iovec> pieces);
  // A peer that has yet to read what was lent to it, or whose message has yet to leave this
  // process. Otherwise `no_peer`.
  int pending_reader() { return has_loans_ ? find_pending_reader() : no_peer; }
  bool has_unread_send(int peer);

  // The next message from `peer`, or null.
  const Cell* peek(int peer) {
    Channel& channel = links_[peer].channel;
    if (!channel.is_connected()) [[unlikely]]
      return peek_unconnected(peer);
    return channel.has_arrived() ? &channel.next() : nullptr;
  }
  // Likewise, for one that should hold `bytes`.
  const Cell* peek(int peer, std::size_t bytes) {
    links_[peer].channel.expect(bytes);
    return peek(peer);
  }
  // If the cell is a loan, read this only within a `DirectReadGuard`.
  const std::byte* payload(int peer, const Cell& cell) const {
    return cell.protocol == Protocol::inlined ? cell.payload : locate(peer, cell);
  }
  // The block that `send` will fill for `answer`, an exchange, once the message that `peek` gave
  // has been taken. That message is as long, and may lie in the block. Null if there is none to be
  // had.
  std::byte* block_for(int peer, const Message& answer) const;
  // Done with the message that `peek` gave.
  void take(int peer, std::size_t bytes) {
    Channel& channel = links_[peer].channel;
    if (!channel.is_connected()) [[unlikely]]
      return transport_.net()->take(remote(peer));
    if (channel.next().protocol != Protocol::inlined) take_payload(peer, bytes);
    channel.take();
    transport_.alert(peer);
  }

  // Brackets the reading of the next messages from `peers`. A lender that fails takes its buffers
  // back at once, and then the constructor or `confirm` throws `PeerFailed`.
  class DirectReadGuard {
   public:
    DirectReadGuard(ChannelSet& lane, std::span<const int> peers);
    DirectReadGuard(const DirectReadGuard&) = delete;
    DirectReadGuard& operator=(const DirectReadGuard&) = delete;
    ~DirectReadGuard() { count(); }
    void confirm() const;

   private:
    bool recalled() const;
    void count() const;

    ChannelSet& channels_;
    std::span<const int> peers_;
  };

 private:
  // Groups that send only small messages never take the large rings and shuttles.
  static constexpr std::size_t small_bytes = 4096;
  static constexpr int class_of(std::size_t bytes) { return bytes <= small_bytes ? 0 : 1; }

  // Each end of a channel makes one of a class, so an end holds at most two.
  struct Shuttles {
    std::array<Address, 2> held{};
    std::uint8_t count = 0;
    bool made = false;
  };
  struct Link {
    Channel channel;
    NetTransport::Channel* remote = nullptr;
    std::uint64_t last_loan = 0;
    std::array<Shuttles, 2> shuttles;
  };
  // Where a payload goes. `space` is null for a loan.
  struct Berth {
    int obstacle = no_peer;
    Protocol protocol = Protocol::staged;
    std::uint64_t location = 0;
    std::byte* space = nullptr;
  };

  bool has_room(int peer) {
    Channel& channel = links_[peer].channel;
    if (!channel.is_open()) open(peer);
    return channel.has_room() || (!channel.is_connected() && connect(peer) && channel.has_room());
  }
  void post(int peer, Protocol protocol, Signature signature) {
    links_[peer].channel.post(protocol, signature);
    transport_.alert(peer);
  }
  NetTransport::Channel& remote(int peer);
  const Cell* peek_unconnected(int peer);
  void open(int peer);
  bool connect(int peer);
  bool delivered(int peer, std::uint64_t count);
  int find_pending_reader();
  Berth find_berth(std::span<const int> peers, const Message& message);
  void prepare(std::span<const int> peers, std::size_t bytes);
  Berth loan_of(const Message& message) const;
  Address shuttle(int peer, std::size_t bytes);
  Berth stage(std::span<const int> peers, std::size_t bytes, int size_class);
  const std::byte* locate(int peer, const Cell& cell) const;
  void take_payload(int peer, std::size_t bytes);

  GroupTransport& transport_;
  int number_;
  bool has_loans_ = false;
  std::size_t chunk_bytes_;
  std::size_t round_bytes_;
  std::vector<Link> links_;
  // Collectives run one at a time, and share a pair. A transfer must not wait for a third rank, so
  // there each peer has its own.
  std::vector<std::array<Staging, 2>> rings_;
};

template <class Fill>
[[gnu::always_inline]] inline int ChannelSet::send(std::span<const int> peers,
                                                   const Message& message, Fill fill) {
  for (const int peer : peers) {
    if (!has_room(peer)) return peer;
  }
  if (message.bytes <= Cell::inline_bytes) {
    for (const int peer : peers) {
      fill(links_[peer].channel.draft().payload);
      post(peer, Protocol::inlined, message.signature);
    }
    return no_peer;
  }
  const Berth berth = find_berth(peers, message);
  if (berth.obstacle != no_peer) return berth.obstacle;
  if (berth.space != nullptr) fill(berth.space);
  for (const int peer : peers) {
    links_[peer].channel.draft().location = berth.location;
    post(peer, berth.protocol, message.signature);
  }
  if (berth.protocol == Protocol::staged && message.bytes <= small_bytes)
    prepare(peers, message.bytes);
  return no_peer;
}

}  // namespace shoal::detail
