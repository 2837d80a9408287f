// A stretch of a rank's life: it makes some groups, mixes checked calls on them, and drops them.
#pragma once

#include <atomic>

#include "shoal/shoal.hpp"
#include "soak/scenario.hpp"

namespace shoal::test {

// All ranks of `base` call. Throws the library's errors, and others for wrong elements. When it
// throws, it has aborted the groups that peers may be waiting in.
void run_episode(const Communicator& base, const Scenario& scenario, int episode,
                 std::atomic<std::uint64_t>& calls_checked);

}  // namespace shoal::test
