// The sizes of the chunks in which data moves.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

#include "select/network_chunks.hpp"

namespace shoal::detail {

// A schedule runs in passes, each over one chunk of every slice. That bounds the memory of a call,
// keeps its data in cache, and lets the ranks of a chain work at the same time.
inline constexpr std::size_t largest_chunk = std::size_t{64} << 10;
// What one rank may send in a round, and so also the size of its scratch.
inline constexpr std::size_t largest_round = std::size_t{1} << 20;

// It depends only on values that all ranks agree on, since they must cut their data alike.
constexpr std::size_t chunk_bytes(Collective collective, int ranks) {
  // Where data flows one way, the receiver is idle until the first chunk is written.
  const std::size_t wanted =
      has_root(collective) || is_point_to_point(collective) ? 16 << 10 : largest_chunk;
  return std::min(wanted, std::bit_floor(largest_round / static_cast<std::size_t>(ranks)));
}

std::size_t chunk_bytes(Collective collective, const Topology& topology);

}  // namespace shoal::detail
