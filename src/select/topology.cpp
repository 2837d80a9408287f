// Ranks must agree on these to the bit, so they are computed in the default floating-point mode.
#include "select/topology.hpp"

#include <cmath>
#include <map>

#include "base/float_mode.hpp"

namespace shoal::detail {
namespace {

// These are estimates for a server with two sockets, and were not measured.
constexpr std::array<Link, level_count - 1> links{{
    {0, 0, 0, 2e-9, 0},
    {0.10e-6, 0.015e-6, 1 / 50e9, 2e-9, 1 / 50e9},
    {0.14e-6, 0.020e-6, 1 / 40e9, 2e-9, 1 / 50e9},
    {0.30e-6, 0.045e-6, 1 / 16e9, 8e-9, 1 / 40e9},
}};

}  // namespace

Network Network::tcp(double bytes_per_second) {
  return {25e-6, 4e-6, 0.25e-9, in_default_float_mode([&] { return 1 / bytes_per_second; }), 0.02};
}

Topology Topology::one_host(int ranks, double ranks_per_core, CostFactors costs) {
  // Ranks that share a core hear from each other only after the scheduler has run each.
  const double round_seconds = ranks_per_core > 1 ? 1.5e-6 : 0.12e-6;
  const Fabric fabric = in_default_float_mode([&] {
    Fabric priced{.round = costs.waiting * round_seconds,
                  .message = costs.moving * 0.015e-6,
                  .byte_sent = costs.moving / 40e9,
                  .byte_received = costs.moving / 25e9,
                  .byte_local = costs.computing / 100e9,
                  .multicast = true};
    std::ranges::transform(links, priced.links.begin(), [&](const Link& link) {
      return Link{costs.waiting * link.round, costs.moving * link.message,
                  costs.moving * link.byte_received, costs.moving * link.shared_message,
                  costs.moving * link.shared_byte};
    });
    return priced;
  });
  return {ranks, ranks_per_core, fabric};
}

void Topology::set_locations(std::vector<Location> given) {
  locations = std::move(given);
  if (std::ranges::adjacent_find(locations, std::not_equal_to()) == locations.end()) {
    return locations.clear();
  }
  for (const auto level : {&Location::socket, &Location::node, &Location::cache}) {
    std::map<int, int> numbers;
    for (Location& each : locations) {
      each.*level = numbers.emplace(each.*level, numbers.size()).first->second;
    }
  }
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
