// Python bindings of the collectives that are fused with arithmetic.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "backend.hpp"

namespace shoal::pytorch {

using BackendClass = pybind11::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>;

// Adds a blocking method for each fused call. shoal/fused.py checks the tensors' shapes first.
void bind_fused_calls(BackendClass& backend_class);

}  // namespace shoal::pytorch
