// Finds the ranks that keep arriving last, from how long each member waited in each collective.
//
// In a collective with no root, no rank can finish before all have arrived, so all finish at about
// the same time. The rank that waited least therefore arrived last. That holds whichever neighbour
// an algorithm makes a rank wait for, and compares no two clocks.
#pragma once

#include <string>
#include <vector>

#include "engine/diagnose/survey.hpp"
#include "shoal/status.hpp"

namespace shoal::detail {

// The worst is first. Ranks are the group's.
std::vector<Straggler> find_stragglers(const GroupReport& group);

// As "arrived last in 93% of all-reduces, by 12 ms".
std::string describe_lateness(const Straggler& straggler);
// As "0.8 ms", "12 ms" or "3.5 s".
std::string describe_duration(std::chrono::duration<double> length);

}  // namespace shoal::detail
