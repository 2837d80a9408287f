// Decides whether a call from Python may go straight to a backend, past PyTorch's dispatcher.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend.hpp"

namespace shoal::pytorch {

// Null if the group's backend for the tensor's device is not Shoal.
c10::intrusive_ptr<Backend> backend_of(c10d::ProcessGroup& group, const at::Tensor& tensor);

// These two need the GIL.
// Whether nothing needs to see a call on this object: no gradient, subclass, tracer or mode.
bool skips_dispatcher(pybind11::handle object);
// Returns null unless a call on `input` can go straight to the group's backend.
c10::intrusive_ptr<Backend> direct_backend(pybind11::handle input, pybind11::handle group);

}  // namespace shoal::pytorch
