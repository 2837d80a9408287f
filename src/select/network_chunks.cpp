#include "select/network_chunks.hpp"

#include <algorithm>
#include <bit>

#include "base/float_mode.hpp"

namespace shoal::detail {

std::size_t network_chunk_bytes(const Topology& topology) {
  constexpr std::size_t largest_round = std::size_t{4} << 20;
  const std::size_t bytes_in_400_us = in_default_float_mode(
      [&] { return static_cast<std::size_t>(std::min(400e-6 / topology.networks[0].byte, 1e9)); });
  const std::size_t wanted = std::clamp<std::size_t>(bytes_in_400_us, 32 << 10, 256 << 10) *
                             (topology.networks[0].has_rendezvous ? 2 : 1);
  return std::bit_floor(std::min(wanted, largest_round / static_cast<std::size_t>(topology.ranks)));
}

}  // namespace shoal::detail
