// Sets the variables through which ranks find each other. Both functions change the calling
// process's own environment, for its children to inherit.
#pragma once

#include "support/descriptor.hpp"

namespace shoal::cli {

// If it chose MASTER_PORT, no other launcher takes that port while the result is open.
[[nodiscard]] Descriptor export_job(int ranks);

void export_rank(int rank);

}  // namespace shoal::cli
