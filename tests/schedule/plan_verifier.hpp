// Extends the proof in schedule/verify.hpp from schedules to what the engine runs: their `Plan`s.
#pragma once

#include <optional>
#include <span>

#include "engine/plan/plan.hpp"
#include "schedule/verify.hpp"

namespace shoal::detail {

// The first violation, if any, given one lane's plan for each rank. It proves that the lowered
// steps make up the collective, and that each flag is true of them, in place and out of place. It
// reads only the plans, so `expected.zero_copy` is ignored. `hosts` is as in `RankInfo`.
std::optional<Violation> verify_plans(ExpectedResult expected, std::span<const Plan> plans,
                                      std::span<const int> hosts = {});

}  // namespace shoal::detail
