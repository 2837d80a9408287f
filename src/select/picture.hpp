// Collects the messages of each round for the picture that `shoal explain` draws.
#pragma once

#include "schedule/schedule.hpp"
#include "shoal/explain.hpp"

namespace shoal::detail {

std::vector<int> ranks_to_picture(Collective collective, RankInfo info);

// It builds the schedules of only those ranks, so a large group costs no more than a small one.
std::vector<Explanation::Round> picture_of(BuildSchedule build, RankInfo info,
                                           const std::vector<int>& ranks, int rounds);

}  // namespace shoal::detail
