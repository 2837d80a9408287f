// In place of CUDA's header, when the kernels are compiled for the host.
#pragma once

#include "shoal/types.hpp"

using __half = shoal::Float16;
