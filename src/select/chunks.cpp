#include "select/chunks.hpp"

#include <algorithm>
#include <bit>

namespace shoal::detail {
namespace {

// A sandbox may hide the caches, and a virtual machine may make them up.
std::size_t own_cache_bytes(const Caches& caches) {
  constexpr std::size_t usual = 512 << 10;
  return std::bit_floor(caches.own == 0 ? usual : std::clamp(caches.own, usual / 2, usual * 4));
}

}  // namespace

std::size_t chunk_bytes(Collective collective, const Topology& topology, int slices) {
  if (topology.spans_hosts()) return network_chunk_bytes(topology);
  const std::size_t cache = own_cache_bytes(topology.caches);
  // Where data flows one way, the receiver is idle until the first chunk is written. But ranks that
  // share a core gain nothing from an early start, and much from fewer switches.
  const bool starts_early = has_root(collective) && topology.ranks_per_core <= 1;
  // A pass between two ranks works on four chunks, which then fill half of a core's cache.
  const std::size_t wanted = cache / (starts_early ? 32 : 8);
  // What a rank may send in a round, and so also the size of its scratch. Many ranks are short of
  // memory and of the shared cache, so it does not grow with a core's own.
  constexpr std::size_t largest_round = std::size_t{1} << 20;
  return std::min(wanted, std::bit_floor(largest_round / static_cast<std::size_t>(slices)));
}

std::size_t streamed_bytes(const Caches& caches) {
  const std::size_t own = own_cache_bytes(caches);
  // The input takes the other half. A virtual machine sees all of a cache that it shares with
  // others, so a share of more than 32 cores' own caches is not believed.
  return caches.last == 0 ? 16 * own : std::clamp(caches.last / 2, own, 16 * own);
}

}  // namespace shoal::detail
