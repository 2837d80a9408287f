#pragma once

#include "shoal/communicator.hpp"
#include "shoal/redistribution.hpp"

namespace shoal::layouts {

// Runs one step of a redistribution in `group`, which a local step does not use. Returns how many
// bytes it took from other ranks.
std::int64_t run_step(const Redistribution::Step& step, int rank, const Communicator& group,
                      Input in, Output out);

}  // namespace shoal::layouts
