// Every rank's schedule for one call, and a plain interpreter to run them on numbers.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "algorithms/registry.hpp"
#include "schedule/verify.hpp"

namespace shoal::detail::test {

using Schedules = std::vector<Schedule>;

// Those that need several hosts, or all the others.
std::vector<const Algorithm*> every_algorithm(bool needing_hosts = false);
const Algorithm& find_algorithm(Collective collective, const std::string& name);
Schedules schedules_of(const Algorithm& algorithm, int ranks, int root = 0);
ExpectedResult expected_of(const Algorithm& algorithm, int root = 0);
std::string label(const Algorithm& algorithm, int ranks, int root = 0);

// A second opinion, which shares no code with the verifier. Ranks take turns at random, some of
// them in place, through short rings, and read zero-copy sources as late as they can.
// Returns what went wrong, or nothing. The steps must be well formed.
std::string run_on_numbers(const ExpectedResult& expected, const Schedules& schedules,
                           std::mt19937& random);

}  // namespace shoal::detail::test
