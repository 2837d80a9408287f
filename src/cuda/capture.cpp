// Needs neither CUDA's header nor Shoal's kernels, since PyTorch's path through the host has none.
#include <dlfcn.h>

#include <atomic>

#include "shoal/cuda.hpp"

namespace shoal::cuda {
namespace {

using ExchangeMode = int (*)(int* mode);
constexpr int relaxed_mode = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED

// Null while the process has not loaded the driver, and so cannot be capturing.
ExchangeMode find_exchange() {
  static std::atomic<ExchangeMode> found{nullptr};
  if (found != nullptr) return found;
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (driver == nullptr) return nullptr;
  return found = reinterpret_cast<ExchangeMode>(dlsym(driver, "cuThreadExchangeStreamCaptureMode"));
}

}  // namespace

RelaxedCaptureMode::RelaxedCaptureMode() {
  int mode = relaxed_mode;
  const ExchangeMode exchange = find_exchange();
  if (exchange != nullptr && exchange(&mode) == 0) before_ = mode;
}

RelaxedCaptureMode::~RelaxedCaptureMode() {
  if (before_) find_exchange()(&*before_);
}

}  // namespace shoal::cuda
