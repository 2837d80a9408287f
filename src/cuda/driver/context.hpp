// A GPU's primary context, which is the one that the CUDA runtime and PyTorch use.
#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <type_traits>

#include "cuda/driver/api.hpp"

namespace shoal::detail::gpu {

inline CUdeviceptr on_device(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
inline std::byte* on_host(CUdeviceptr pointer) { return reinterpret_cast<std::byte*>(pointer); }

// Any thread may use it.
class PrimaryContext {
 public:
  explicit PrimaryContext(int number) {
    cu_.check(cu_.cuDeviceGet(&device_, number), "find the GPU");
    cu_.check(cu_.relaxed(cu_.cuDevicePrimaryCtxRetain, &context_, device_),
              fmt::format("create a context on GPU {}", number));
  }
  PrimaryContext(const PrimaryContext&) = delete;
  PrimaryContext& operator=(const PrimaryContext&) = delete;
  ~PrimaryContext() { cu_.relaxed(cu_.cuDevicePrimaryCtxRelease, device_); }

  CUdevice device() const { return device_; }

  // Calls a driver function in this context, and then restores the thread's own.
  template <class... Parameters>
  CUresult call(CUresult (*function)(Parameters...),
                std::type_identity_t<Parameters>... arguments) const {
    CUcontext before = nullptr;
    cu_.cuCtxGetCurrent(&before);
    if (before != context_) {
      if (const CUresult result = cu_.cuCtxSetCurrent(context_)) return result;
    }
    const CUresult result = cu_.relaxed(function, arguments...);
    if (before != context_) cu_.cuCtxSetCurrent(before);
    return result;
  }

  // After a fault every call returns its error, and these calls have no other reason to fail.
  bool is_broken() const noexcept {
    CUevent event = nullptr;
    CUresult result = call(cu_.cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    if (result == CUDA_SUCCESS) result = call(cu_.cuEventQuery, event);
    if (event != nullptr) call(cu_.cuEventDestroy, event);
    return result != CUDA_SUCCESS && result != CUDA_ERROR_OUT_OF_MEMORY;
  }

 private:
  const Driver& cu_ = Driver::get();
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
};

}  // namespace shoal::detail::gpu
