// Lays jobs out as tracks: one for each job, in it one for each rank, and in that its groups.
#pragma once

#include <ostream>
#include <vector>

#include "trace/rank_trace.hpp"

namespace shoal::cli {

// The jobs' clocks have been aligned.
void write_timeline(std::ostream& out, const std::vector<JobTrace>& jobs);

}  // namespace shoal::cli
