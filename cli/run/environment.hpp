// Sets the variables that ranks start with. These functions change the calling
// process's own environment, for its children to inherit.
#pragma once

#include "support/descriptor.hpp"

namespace shoal::cli {

// If it chose MASTER_PORT, no other launcher takes that port while the result is open.
[[nodiscard]] Descriptor export_job(int ranks);

void export_rank(int rank);

// Puts the folder of the torch_npu stand-in first on PYTHONPATH.
void export_npu_path();

}  // namespace shoal::cli
