#pragma once

#include "algorithms/registry.hpp"
#include "shoal/explain.hpp"

namespace shoal::detail {

std::vector<int> ranks_to_picture(Collective collective, RankInfo info);

// The messages of a lane, from the schedules of only a few ranks.
std::vector<Explanation::Round> picture_of(Schedule (*build)(RankInfo), RankInfo info,
                                           const std::vector<int>& ranks, int rounds);

}  // namespace shoal::detail
