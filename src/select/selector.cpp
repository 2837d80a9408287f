#include "select/selector.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/float_mode.hpp"

namespace shoal::detail {
namespace {

// A network lets a short burst through at once, whatever its rate, so a split gains nothing there.
constexpr std::size_t least_bytes_to_split = 64 << 10;

std::string_view why_it_cannot_run(const Algorithm& algorithm, const Topology& topology) {
  if (algorithm.needs_hosts() && !topology.spans_hosts()) return "needs several hosts";
  if (algorithm.build_second != nullptr && topology.networks.size() < 2) {
    return "needs two networks";
  }
  return {};
}

std::string_view why_only_if_forced(const Algorithm& algorithm, const Topology& topology,
                                    std::size_t bytes) {
  if (!topology.spans_hosts()) return {};
  const bool shared = topology.hosts.back() < topology.ranks - 1;
  if (algorithm.family == Family::hierarchical && !shared) return "no host has several ranks";
  // A chain from another root may enter a host twice, which the costs for root 0 do not show.
  if (algorithm.traits().is_chain && has_root(algorithm.collective) && shared) {
    return "may pass through a host twice";
  }
  if (algorithm.build_second != nullptr && bytes < least_bytes_to_split) {
    return "too small to split";
  }
  return {};
}

bool is_forced(const Algorithm& algorithm, const Topology& topology, const Preference& preference) {
  if (preference.forced) {
    return algorithm.family == preference.forced &&
           (preference.variant.empty() || algorithm.variant.empty() ||
            algorithm.variant == preference.variant);
  }
  const Preference::Levels& levels = preference.levels.at(static_cast<int>(algorithm.collective));
  if (!topology.spans_hosts()) return algorithm.family == levels.in_one_host;
  if (topology.hosts.back() == topology.ranks - 1) return algorithm.family == levels.between_hosts;
  return levels.between_hosts && algorithm.family == Family::hierarchical &&
         algorithm.variant == to_string(*levels.between_hosts);
}

}  // namespace

std::vector<Candidate> candidates_for(Collective collective, const Topology& topology,
                                      int size_class, bool floats, const Preference& preference,
                                      int width) {
  const auto algorithms = algorithms_for(collective);
  const std::size_t bytes = class_bytes(size_class);
  const auto reorders = [&](const Algorithm& each) {
    return floats && reduces(collective) && !each.keeps_rank_order();
  };
  const bool force_applies = std::ranges::any_of(algorithms, [&](const auto& each) {
    return each.serves(topology.ranks) && is_forced(each, topology, preference) &&
           why_it_cannot_run(each, topology).empty() &&
           !(preference.reproducible && reorders(each));
  });
  // Rank order costs next to nothing in one host. Between hosts it costs bytes on the network.
  const bool wants_order = preference.reproducible || !topology.spans_hosts();

  std::vector<Candidate> candidates;
  for (const Algorithm& algorithm : algorithms) {
    if (!algorithm.serves(topology.ranks)) break;
    std::string_view excluded = why_it_cannot_run(algorithm, topology);
    if (!excluded.empty()) {
      candidates.push_back({&algorithm, 0, 1, {}, excluded, /*applies=*/false});
      continue;
    }
    if (force_applies) {
      if (!is_forced(algorithm, topology, preference)) excluded = "another algorithm is forced";
    } else if (wants_order && reorders(algorithm)) {
      excluded = "does not reduce floats in rank order";
    } else {
      excluded = why_only_if_forced(algorithm, topology, bytes);
    }
    candidates.push_back(in_default_float_mode([&] {
      const Profile profile = profile_of(algorithm, topology, std::max(width, 1));
      const Cost cost = cost_of(collective, profile, topology, bytes);
      return Candidate{&algorithm, profile.rounds, profile.slices, cost, excluded};
    }));
  }
  return candidates;
}

std::size_t best_of(const std::vector<Candidate>& candidates) {
  // Whole nanoseconds, so that no rounding breaks a tie differently on two ranks.
  const auto key = [](const Candidate& each) {
    return std::pair(!each.excluded.empty(), std::floor(each.cost.total() * 1e9));
  };
  const auto best =
      in_default_float_mode([&] { return std::ranges::min_element(candidates, {}, key); });
  return static_cast<std::size_t>(best - candidates.begin());
}

}  // namespace shoal::detail
