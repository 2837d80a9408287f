// Prices a schedule that runs between hosts, as a pipeline: the first pass takes its rounds one
// after another, and each further pass adds the time of whatever is busiest.
#pragma once

#include "select/cost.hpp"

namespace shoal::detail {

LaneProfile lane_profile_of(BuildSchedule build, const Topology& topology, const Network& network,
                            int width);

Cost cost_between_hosts(Collective collective, const Profile& profile, const Topology& topology,
                        std::size_t bytes);

}  // namespace shoal::detail
