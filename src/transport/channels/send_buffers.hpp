// The shared memory into which a channel set copies payloads: staging rings, and the ping-pong
// buffers that two ranks pass back and forth. Each is allocated on first use.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "transport/channels/channel_table.hpp"
#include "transport/shm/staging_ring.hpp"

namespace shoal::detail {

// Where a payload goes, unless the peer `blocker` must first make room.
struct SendSlot {
  int blocker = no_peer;
  Protocol protocol = Protocol::staged;
  std::uint64_t location = 0;  // For the cell.
  std::byte* space = nullptr;  // Where to copy the payload. Null for a zero-copy send.
};

class SendBuffers {
 public:
  // There are two size classes, so that a group that sends only small messages takes little memory.
  static constexpr std::size_t small_bytes = 4096;

  // The sizes are as for `ChannelSet`.
  SendBuffers(int peers, bool is_point_to_point, std::size_t chunk_bytes, std::size_t round_bytes)
      : has_ring_per_peer_(is_point_to_point),
        chunk_bytes_(chunk_bytes),
        round_bytes_(round_bytes),
        ping_pong_(peers),
        rings_(has_ring_per_peer_ ? peers : 1) {}

  void allow_rounds_of(std::size_t bytes) { round_bytes_ = std::max(round_bytes_, bytes); }

  // Reserves space for the next message to `peers`.
  SendSlot reserve(ChannelTable& channels, std::span<const int> peers, std::size_t bytes,
                   bool is_sendrecv);
  // Fetches the ring space for another small message, while the readers are busy with this one.
  void prepare_next(ChannelTable& channels, int peer, std::size_t bytes, Collective collective);
  // The ping-pong buffer that `reserve` will give once `incoming` has been released, or 0.
  Address next_ping_pong(int peer, const Cell& incoming, std::size_t bytes) const;
  // Does the reader's part, once it has read the payload of `incoming`.
  void release(const Segment& segment, int peer, const Cell& incoming, std::size_t bytes);

 private:
  // Each end of a channel allocates one buffer of a size class, so an end holds at most two.
  struct PingPongBuffers {
    std::array<Address, 2> held{};
    std::uint8_t count = 0;
    bool has_allocated = false;
  };

  static constexpr int size_class_of(std::size_t bytes) { return bytes <= small_bytes ? 0 : 1; }
  StagingRing& ring_for(int peer, int size_class) {
    return rings_[has_ring_per_peer_ ? peer : 0][size_class];
  }
  Address take_ping_pong(GroupTransport& transport, int peer, std::size_t bytes);
  bool grow(StagingRing& ring, GroupTransport& transport, std::size_t bytes, int size_class) const;
  SendSlot stage(ChannelTable& channels, std::span<const int> peers, std::size_t bytes,
                 int size_class);

  // Collectives run one at a time, and share their rings among all peers. A point-to-point message
  // must not wait for a third rank.
  bool has_ring_per_peer_;
  std::size_t chunk_bytes_;
  std::size_t round_bytes_;
  std::vector<std::array<PingPongBuffers, 2>> ping_pong_;  // By peer and size class.
  std::vector<std::array<StagingRing, 2>> rings_;
};

}  // namespace shoal::detail
