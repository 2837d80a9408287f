#pragma once

#include "algorithms/registry.hpp"
#include "shoal/explain.hpp"

namespace shoal::detail {

// Fills in the pictured ranks and rounds, from the schedules of only a few ranks.
void add_picture(Explanation& explanation, const Algorithm& algorithm, Seat seat);

}  // namespace shoal::detail
