// A rank's channels to the members of a group, and the choice of protocol for each message.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "transport/mailbox.hpp"
#include "transport/shm/channel.hpp"
#include "transport/shm/staging.hpp"

namespace shoal::detail {

struct Message {
  Signature signature;
  std::size_t bytes;
  // The payload, if the readers may fetch it from where it lies until `borrower` is nobody.
  const std::byte* lendable;
  // The one reader sends a message back in the same round.
  bool exchange;
};

// Thrown on meeting a peer that cannot go on. The posts say why.
struct Broken {};

// All memory is taken on first need. No call waits. For one thread at a time.
class Lane {
 public:
  // A message holds up to `round_bytes`, and so do all of one round together. Where a message goes
  // to a single peer in an exchange, it holds up to `chunk_bytes` to be shuttled.
  Lane(Mailbox& mailbox, int number, std::size_t chunk_bytes, std::size_t round_bytes)
      : mailbox_(mailbox),
        number_(number),
        chunk_bytes_(chunk_bytes),
        round_bytes_(round_bytes),
        links_(mailbox.size()),
        rings_(number == transfer_lane ? mailbox.size() : 1) {}

  // Sends to all of `peers`, none of them remote, and returns `nobody`, or to none and returns who
  // must first make room. `fill` writes the payload to the address that it is given.
  template <class Fill>
  int send(std::span<const int> peers, const Message& message, Fill fill);
  // Likewise to a remote peer, over a path as in `most_paths`. `pieces[0]` is for the header.
  int send_remote(int peer, int path, Signature signature, std::span<iovec> pieces);
  // A peer that has yet to read what was lent to it, or whose message has yet to leave this
  // process. Otherwise `nobody`.
  int borrower() { return has_loans_ ? find_borrower() : nobody; }
  bool borrows(int peer);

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
  // If the cell is a loan, read this only within a `Borrowing`.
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
      return mailbox_.exchange()->take(remote(peer));
    if (channel.next().protocol != Protocol::inlined) take_payload(peer, bytes);
    channel.take();
    mailbox_.alert(peer);
  }

  // Brackets the reading of the next messages from `peers`. A lender that fails takes its buffers
  // back at once, and then the constructor or `confirm` throws `Broken`.
  class Borrowing {
   public:
    Borrowing(Lane& lane, std::span<const int> peers);
    Borrowing(const Borrowing&) = delete;
    Borrowing& operator=(const Borrowing&) = delete;
    ~Borrowing() { count(); }
    void confirm() const;

   private:
    bool recalled() const;
    void count() const;

    Lane& lane_;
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
    Exchange::Channel* remote = nullptr;
    std::uint64_t last_loan = 0;
    std::array<Shuttles, 2> shuttles;
  };
  // Where a payload goes. `space` is null for a loan.
  struct Berth {
    int obstacle = nobody;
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
    mailbox_.alert(peer);
  }
  Exchange::Channel& remote(int peer);
  const Cell* peek_unconnected(int peer);
  void open(int peer);
  bool connect(int peer);
  bool delivered(int peer, std::uint64_t count);
  int find_borrower();
  Berth find_berth(std::span<const int> peers, const Message& message);
  void prepare(std::span<const int> peers, std::size_t bytes);
  Berth loan_of(const Message& message) const;
  Address shuttle(int peer, std::size_t bytes);
  Berth stage(std::span<const int> peers, std::size_t bytes, int size_class);
  const std::byte* locate(int peer, const Cell& cell) const;
  void take_payload(int peer, std::size_t bytes);

  Mailbox& mailbox_;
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
[[gnu::always_inline]] inline int Lane::send(std::span<const int> peers, const Message& message,
                                             Fill fill) {
  for (const int peer : peers) {
    if (!has_room(peer)) return peer;
  }
  if (message.bytes <= Cell::inline_bytes) {
    for (const int peer : peers) {
      fill(links_[peer].channel.draft().payload);
      post(peer, Protocol::inlined, message.signature);
    }
    return nobody;
  }
  const Berth berth = find_berth(peers, message);
  if (berth.obstacle != nobody) return berth.obstacle;
  if (berth.space != nullptr) fill(berth.space);
  for (const int peer : peers) {
    links_[peer].channel.draft().location = berth.location;
    post(peer, berth.protocol, message.signature);
  }
  if (berth.protocol == Protocol::staged && message.bytes <= small_bytes)
    prepare(peers, message.bytes);
  return nobody;
}

}  // namespace shoal::detail
