// The CUDA driver, loaded at run time.
#pragma once

#include <cuda.h>

#include <string_view>
#include <type_traits>

namespace shoal::detail::gpu {

// cuda.h turns some of these names into versioned ones, here as in the calls.
#define SHOAL_DRIVER_FUNCTIONS(F)      \
  F(cuInit)                            \
  F(cuGetErrorName)                    \
  F(cuGetErrorString)                  \
  F(cuDeviceGetCount)                  \
  F(cuDeviceGet)                       \
  F(cuDeviceGetAttribute)              \
  F(cuDeviceGetUuid)                   \
  F(cuDeviceCanAccessPeer)             \
  F(cuDevicePrimaryCtxRetain)          \
  F(cuDevicePrimaryCtxRelease)         \
  F(cuCtxGetCurrent)                   \
  F(cuCtxSetCurrent)                   \
  F(cuCtxEnablePeerAccess)             \
  F(cuCtxGetStreamPriorityRange)       \
  F(cuThreadExchangeStreamCaptureMode) \
  F(cuModuleLoadData)                  \
  F(cuModuleUnload)                    \
  F(cuModuleGetFunction)               \
  F(cuLaunchKernel)                    \
  F(cuPointerGetAttributes)            \
  F(cuMemGetInfo)                      \
  F(cuMemAlloc)                        \
  F(cuMemFree)                         \
  F(cuMemHostAlloc)                    \
  F(cuMemFreeHost)                     \
  F(cuMemHostRegister)                 \
  F(cuMemHostUnregister)               \
  F(cuMemHostGetDevicePointer)         \
  F(cuMemcpyAsync)                     \
  F(cuMemsetD8Async)                   \
  F(cuIpcGetMemHandle)                 \
  F(cuIpcOpenMemHandle)                \
  F(cuIpcCloseMemHandle)               \
  F(cuStreamCreateWithPriority)        \
  F(cuStreamDestroy)                   \
  F(cuStreamIsCapturing)               \
  F(cuStreamWaitEvent)                 \
  F(cuStreamBatchMemOp)                \
  F(cuStreamSynchronize)               \
  F(cuEventCreate)                     \
  F(cuEventDestroy)                    \
  F(cuEventRecord)                     \
  F(cuEventQuery)                      \
  F(cuEventSynchronize)

struct Driver {
  // The first call loads and initializes the driver. Throws an error that says what is missing.
  static const Driver& get();

  // Reports a failure as "cannot <action>: <reason>".
  void check(CUresult result, std::string_view action) const;

  // Calls a function in the relaxed capture mode. In the default mode, a call that allocates, frees
  // or waits would break the graph that any other thread is capturing.
  template <class... Parameters>
  CUresult relaxed(CUresult (*function)(Parameters...),
                   std::type_identity_t<Parameters>... arguments) const {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    const bool is_changed = cuThreadExchangeStreamCaptureMode(&mode) == CUDA_SUCCESS;
    const CUresult result = function(arguments...);
    if (is_changed) cuThreadExchangeStreamCaptureMode(&mode);
    return result;
  }

// NOLINTNEXTLINE(bugprone-macro-parentheses): it is a name
#define SHOAL_DECLARE(name) decltype(&::name) name = nullptr;
  SHOAL_DRIVER_FUNCTIONS(SHOAL_DECLARE)
#undef SHOAL_DECLARE
};

}  // namespace shoal::detail::gpu
