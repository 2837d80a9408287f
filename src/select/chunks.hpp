// The sizes that follow from a host's caches: of chunks, and of an output that bypasses them.
#pragma once

#include <cstddef>

#include "select/network_chunks.hpp"

namespace shoal::detail {

// A schedule runs in passes, each over one chunk of each of its `slices`. That bounds the memory of
// a call, keeps its data in cache, and lets the ranks of a chain work at the same time. The size
// depends only on values that all ranks agree on, since they must cut their data alike.
std::size_t chunk_bytes(Collective collective, const Topology& topology, int slices);
// For a slice a rank.
inline std::size_t chunk_bytes(Collective collective, const Topology& topology) {
  return chunk_bytes(collective, topology, topology.ranks);
}

// An output of this size or more is written with streamed stores.
std::size_t streamed_bytes(const Caches& caches);

}  // namespace shoal::detail
