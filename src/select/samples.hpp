// The ranks whose schedules the cost model reads. They stand for all.
#pragma once

#include <set>
#include <vector>

#include "schedule/domains.hpp"

namespace shoal::detail {

struct SampledRank {
  int rank;
  double weight;  // How many ranks of its host it stands for.
};

// The hosts with the most and the fewest ranks, and those where an algorithm over ranks or over
// hosts has its busiest member.
std::set<int> sampled_hosts(const Domains& domains);

// `by_tier` samples the first ranks of each tier's domains apart, since they lead a tree.
std::vector<SampledRank> sampled_ranks(const Domains& domains, int host, bool by_tier);

}  // namespace shoal::detail
