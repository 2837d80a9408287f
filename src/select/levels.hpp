// For `shoal explain`: puts ranks on a machine, and counts what crosses each of its levels.
#pragma once

#include <vector>

#include "algorithms/registry.hpp"
#include "select/topology.hpp"
#include "shoal/explain.hpp"

namespace shoal::detail {

// Throws if the description is not valid, or if it is "this" and hwloc can tell nothing.
Machine machine_named(const std::string& description);

// Pins each of the topology's ranks to one core of its host.
void place_ranks(Topology& topology, const Machine& machine, ExplainRequest::Placement placement);

// From the outside in, with nothing counted yet.
std::vector<Explanation::Level> levels_of(const Domains& domains);

// Adds the messages of a lane that carries `bytes`. It builds every rank's schedule.
void count_messages(std::vector<Explanation::Level>& levels, BuildSchedule build, RankInfo info,
                    double bytes, double chunk_bytes);

}  // namespace shoal::detail
