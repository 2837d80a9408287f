// The variables through which ranks find each other. These change the calling process's own
// environment, for its children to inherit.
#pragma once

#include "run/descriptor.hpp"

namespace shoal::cli {

// Returns a claim on the port that it chose, if any. No other launcher takes a claimed port.
[[nodiscard]] Descriptor export_job(int ranks);

void export_rank(int rank);

}  // namespace shoal::cli
