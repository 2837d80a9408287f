// Runs one step of a redistribution on host buffers.
#pragma once

#include "shoal/communicator.hpp"
#include "shoal/redistribution.hpp"

namespace shoal::layouts {

// Returns the bytes received from other ranks. A step without a collective does not use `group`.
std::int64_t run_step(const Redistribution::Step& step, int rank, const Communicator& group,
                      Input in, Output out);

}  // namespace shoal::layouts
