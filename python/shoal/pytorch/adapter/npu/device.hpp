// The device "npu" of the torch_npu stand-in: PyTorch's PrivateUse1 device, on host memory. Nothing
// is registered with PyTorch until `torch_npu` is imported.
#pragma once

#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>

namespace shoal::pytorch::npu {

// The host can address such a device's memory, and its streams have finished all that they were
// given.
bool is_npu(c10::Device device);
// Whether `npu_format_cast` has given an npu tensor's storage one of the chip's own formats.
bool has_internal_format(const at::Tensor& tensor);

void bind_device(pybind11::module_& module);

}  // namespace shoal::pytorch::npu
