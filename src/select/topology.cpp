// Ranks must agree on these to the bit, so they are computed in the default floating-point mode.
#include "select/topology.hpp"

#include <cmath>

#include "base/float_mode.hpp"

namespace shoal::detail {

Network Network::tcp(double bytes_per_second) {
  return {25e-6, 4e-6, 0.25e-9, in_default_float_mode([&] { return 1 / bytes_per_second; }), 0.02};
}

Topology Topology::one_host(int ranks, double ranks_per_core, CostFactors costs) {
  // Ranks that share a core hear from each other only after the scheduler has run each.
  const double round_seconds = ranks_per_core > 1 ? 1.5e-6 : 0.12e-6;
  const Fabric fabric = in_default_float_mode([&] {
    return Fabric{.round = costs.waiting * round_seconds,
                  .message = costs.moving * 0.015e-6,
                  .byte_sent = costs.moving / 40e9,
                  .byte_received = costs.moving / 25e9,
                  .byte_local = costs.computing / 100e9,
                  .multicast = true};
  });
  return {ranks, ranks_per_core, fabric};
}

double first_lane_share(const Topology& topology) {
  const std::vector<Network>& networks = topology.networks;
  return in_default_float_mode(
      [&] { return networks[1].byte / (networks[0].byte + networks[1].byte); });
}

std::size_t first_lane_bytes(double share, std::size_t slice_bytes) {
  const std::size_t lines = in_default_float_mode([&] {
    return static_cast<std::size_t>(std::round(share * static_cast<double>(slice_bytes) / 64));
  });
  return std::min(lines * 64, slice_bytes);
}

}  // namespace shoal::detail
