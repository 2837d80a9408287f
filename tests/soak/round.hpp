// Runs one round of the soak: one job, from its start to its end.
#pragma once

#include <chrono>
#include <cstdint>

#include "soak/scenario.hpp"

namespace shoal::test {

Capabilities find_capabilities();

// Runs the scenario's job, and fails the test on a wrong element, an error that no kill explains, a
// warning, a hang or a leak. Laps end at `deadline`, unless a leak is suspected. Returns how many
// calls were checked, counting each rank's.
std::uint64_t run_round(const Scenario& scenario, std::chrono::steady_clock::time_point deadline);

}  // namespace shoal::test
