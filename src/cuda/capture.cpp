// `RelaxedCaptureMode`. It needs neither CUDA's header nor Shoal's kernels, because the PyTorch
// adapter also uses it in builds without them.
#include <dlfcn.h>

#include <atomic>

#include "shoal/cuda.hpp"

namespace shoal::cuda {
namespace {

using SwapMode = int (*)(int* mode);
constexpr int relaxed_mode = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED

// Null while the process has not loaded the driver, and so cannot be capturing.
SwapMode find_swap_mode() {
  static std::atomic<SwapMode> found{nullptr};
  if (found != nullptr) return found;
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (driver == nullptr) return nullptr;
  return found = reinterpret_cast<SwapMode>(dlsym(driver, "cuThreadExchangeStreamCaptureMode"));
}

}  // namespace

RelaxedCaptureMode::RelaxedCaptureMode() {
  int mode = relaxed_mode;
  const SwapMode swap_mode = find_swap_mode();
  if (swap_mode != nullptr && swap_mode(&mode) == 0) before_ = mode;
}

RelaxedCaptureMode::~RelaxedCaptureMode() {
  if (before_) find_swap_mode()(&*before_);
}

}  // namespace shoal::cuda
