// Puts the times of a job's ranks on one clock.
#pragma once

#include "trace/rank_trace.hpp"

namespace shoal::cli {

// Rewrites every time as nanoseconds since 1970, by the clock of the first rank's host. Another
// clock is fitted so that no call ends before a call that it depends on has started. One that
// shares no call with the rest is placed by its host's wall clock.
void align_clocks(JobTrace& job);

}  // namespace shoal::cli
