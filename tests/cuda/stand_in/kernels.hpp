// The source of the real kernels, compiled for the host, where the sanitizers can see it.
#pragma once

#include <string_view>

#include "cuda/kernel_args.hpp"

namespace shoal::test {

// One thread's work.
using Kernel = void (*)(const void* args);

// Null if there is none.
Kernel find_kernel(std::string_view name);
// Only if `has_barriers` do a block's threads run side by side.
void run_kernel(Kernel kernel, detail::gpu::LaunchGrid grid, const void* args, bool has_barriers);

}  // namespace shoal::test
