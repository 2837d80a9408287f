// An episode of the soak: a rank makes some groups, mixes checked calls on them, and drops them.
#pragma once

#include <atomic>
#include <vector>

#include "shoal/shoal.hpp"
#include "soak/scenario.hpp"

namespace shoal::test {

// All ranks of `base` call. Throws the library's errors, and others for wrong elements. It then
// leaves its groups in `subgroups`, where peers may wait until this rank shrinks `base`.
void run_episode(const Communicator& base, const Scenario& scenario, int episode,
                 std::vector<Communicator>& subgroups, std::atomic<std::uint64_t>& calls_checked);

}  // namespace shoal::test
