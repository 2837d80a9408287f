// The kernels of `shoal.ops`: blocking collectives that skip torch.distributed.
#pragma once

#include <pybind11/pybind11.h>

namespace shoal::pytorch {

// Adds a function for each, which returns None if the call must go through PyTorch's dispatcher.
// shoal/_operators.py defines the operators that it then reaches.
void bind_operators(pybind11::module_& module);

}  // namespace shoal::pytorch
