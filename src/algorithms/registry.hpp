#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/collective.hpp"
#include "base/settings.hpp"
#include "schedule/schedule.hpp"

namespace shoal::detail {

struct Algorithm {
  Collective collective;
  Family family;
  std::string_view variant;  // Empty if the family has only one for this collective.
  Schedule (*build)(RankInfo);
  // If set, a second lane with as many slices. It runs at the same time over the second network, on
  // the part of each slice that the first lane leaves.
  Schedule (*build_second)(RankInfo) = nullptr;

  std::string name() const;
  bool serves(int ranks) const { return ranks > 1 || family == Family::mesh; }
  bool needs_hosts() const { return family == Family::hierarchical || build_second != nullptr; }
  // Whether every reduction is one step over all ranks, in rank order.
  bool keeps_rank_order() const { return family == Family::mesh; }
  bool has_partials() const { return reduces(collective) && !keeps_rank_order(); }
};

// Mesh comes first, and those that need hosts last. None for send and recv. A call's signature
// holds a position in this list.
std::span<const Algorithm> algorithms_for(Collective collective);

}  // namespace shoal::detail
