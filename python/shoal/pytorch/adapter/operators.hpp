// The kernels of `shoal.ops`: blocking collectives that skip torch.distributed.
#pragma once

#include <pybind11/pybind11.h>

#include "backend.hpp"

namespace shoal::pytorch {

// Adds a function for each, which returns None if the call must go through PyTorch's dispatcher.
// shoal/_operators.py defines the operators that it then reaches.
void bind_operators(pybind11::module_& module);

// Blocks, so the caller should release the GIL.
void sum_in_place(Backend& backend, const at::Tensor& tensor, int tag);

}  // namespace shoal::pytorch
