#include "select/chunks.hpp"

namespace shoal::detail {

std::size_t chunk_bytes(Collective collective, const Topology& topology) {
  if (topology.spans_hosts()) return network_chunk_bytes(topology);
  // Ranks that share a core gain nothing from an early start, and much from fewer switches.
  return chunk_bytes(topology.ranks_per_core > 1 ? Collective::all_reduce : collective,
                     topology.ranks);
}

}  // namespace shoal::detail
