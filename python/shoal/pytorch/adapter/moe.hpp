// Python bindings of a mixture of experts' calls.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace shoal::pytorch {

// Adds the submodule `moe`. Its calls block, ignore autograd, and take a device's tensors through
// the host. The package shoal.moe checks their shapes first.
void bind_moe_calls(pybind11::module_& module);

}  // namespace shoal::pytorch
