// In place of CUDA's header, when the kernels are compiled for the host.
#pragma once

#include "shoal/types.hpp"

using __nv_bfloat16 = shoal::BFloat16;
