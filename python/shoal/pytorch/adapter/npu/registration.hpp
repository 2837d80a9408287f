// Registers the device's kernels with PyTorch's dispatcher, for the life of the process.
#pragma once

#include <torch/library.h>

namespace shoal::pytorch::npu {

// With "_" for the operators of all namespaces.
inline torch::Library& new_library(const char* space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void register_operators();
void register_autocast();

}  // namespace shoal::pytorch::npu
