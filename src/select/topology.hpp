#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

#include "base/collective.hpp"

namespace shoal::detail {

// What it costs, in seconds, to move data between two ranks.
struct Fabric {
  double round;    // Until a message can be read.
  double message;  // To post one, or to take one.
  double byte_sent;
  double byte_received;
  double byte_local;  // To read or write a byte of the rank's own.
  bool multicast;     // One write serves all the readers of a send.
};

// All that a choice of algorithm may depend on. It is the same on every rank.
struct Topology {
  static Topology one_host(int ranks, double ranks_per_core = 1) {
    // Ranks that share a core hear from each other only after each has had a turn.
    const double turns = ranks_per_core > 1 ? 1.5e-6 : 0.12e-6;
    return {ranks,
            ranks_per_core,
            {.round = turns,
             .message = 0.015e-6,
             .byte_sent = 1 / 40e9,
             .byte_received = 1 / 25e9,
             .byte_local = 1 / 100e9,
             .multicast = true}};
  }

  int ranks;
  double ranks_per_core;
  Fabric fabric;
};

// A schedule runs in passes, each over one chunk of every slice. That bounds the memory of a call,
// keeps its data in cache, and lets the ranks of a chain work at the same time.
inline constexpr std::size_t largest_chunk = std::size_t{64} << 10;
// What one rank may send in a round, and so also the size of its scratch.
inline constexpr std::size_t largest_round = std::size_t{1} << 20;

// It depends only on values that all ranks agree on, since they must cut their data alike.
constexpr std::size_t chunk_bytes(Collective collective, int ranks) {
  // Where data flows one way, the receiver is idle until the first chunk is written.
  const std::size_t wanted =
      has_root(collective) || is_transfer(collective) ? 16 << 10 : largest_chunk;
  return std::min(wanted, std::bit_floor(largest_round / static_cast<std::size_t>(ranks)));
}

}  // namespace shoal::detail
