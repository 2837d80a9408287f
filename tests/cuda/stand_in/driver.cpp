// A libcuda.so.1 with one `HostDevice`. With it, whole programs take their CUDA paths unchanged on
// a machine that has no GPU. It follows CUDA's manual, and so cannot show where a real one differs.
// STAND_IN_LACKS names a feature that it then has not, as in `lacks`.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <atomic>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <thread>
#include <utility>

#include "cuda/stand_in/addresses.hpp"
#include "cuda/stand_in/host_device.hpp"

namespace {

using namespace shoal::test;
using namespace shoal::detail::gpu;

struct Context {
  std::shared_ptr<HostDevice> device = HostDevice::make({});
  Stream default_stream = device->make_stream();
};

// Never destroyed, as its streams may run until the process ends.
Context& context() {
  static auto& only = *new Context;
  return only;
}
HostDevice& gpu() { return *context().device; }

thread_local CUcontext current = nullptr;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// The one graph capture that may be under way. It records nothing, and only notes if it was broken.
struct Capture {
  std::atomic<CUstream> stream{nullptr};
  std::atomic<CUstreamCaptureMode> mode{};
  std::atomic<std::thread::id> thread;
  std::atomic<bool> is_broken{false};
} capture;

// "host_register", "shared_memory_register" (which no attribute shows) or "memory_operations".
bool lacks(std::string_view feature) {
  const char* value = std::getenv("STAND_IN_LACKS");
  return value != nullptr && value == feature;
}

struct Function {
  Kernel kernel;
  bool is_fused;
};

// 0, 1 and 2 are names of the default streams.
Stream real(CUstream stream) {
  return reinterpret_cast<std::uintptr_t>(stream) <= 2 ? context().default_stream : stream;
}
std::byte* real(CUdeviceptr address) { return behind(reinterpret_cast<std::byte*>(address)); }
CUdeviceptr shown(const std::byte* address) {
  return reinterpret_cast<CUdeviceptr>(address) | device_bit;
}

CUresult success_if(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  return condition ? CUDA_SUCCESS : otherwise;
}

template <class Action>
CUresult in_context(Action action) {
  if (current == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  try {
    action();
    return CUDA_SUCCESS;
  } catch (const std::exception&) {
    return gpu().is_broken() ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_ERROR_OUT_OF_MEMORY;
  }
}

CUresult break_capture() {
  capture.is_broken = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

// For what the manual calls "potentially unsafe" during a capture.
template <class Action>
CUresult unless_capturing(Action action) {
  const bool is_exempt = capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                         capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED;
  const bool is_concerned = capture.thread == std::this_thread::get_id() ||
                            (capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                             capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
  return capture.stream != nullptr && is_concerned && !is_exempt ? break_capture()
                                                                 : in_context(action);
}

CUresult release(std::byte* memory) {
  return unless_capturing([&] {
    gpu().drain();
    gpu().free(memory, MemoryKind::device);
  });
}

}  // namespace

// The parameters have shorter names than in cuda.h.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** name) {
  return *name = "an error of the stand-in", CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
          : error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
                                              : "invalid argument";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return *count = 1, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int number) { return *device = 0, success_if(number == 0); }
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice) {
  return *uuid = std::bit_cast<CUuuid>(gpu().uuid()), CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING ||
           attribute == CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY ||
           (attribute == CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED && !lacks("host_register"));
  return CUDA_SUCCESS;
}
CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) { return *can = 0, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* primary, CUdevice) {
  return *primary = reinterpret_cast<CUcontext>(&context()), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* found) { return *found = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext wanted) { return current = wanted, CUDA_SUCCESS; }
CUresult cuCtxEnablePeerAccess(CUcontext, unsigned) { return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED; }
CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  return in_context([&] { *lowest = *highest = 0; });
}
// It includes the stream that is being captured, so no mode allows it.
CUresult cuCtxSynchronize() {
  return capture.stream != nullptr ? break_capture() : in_context([] { gpu().drain(); });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  capture.is_broken = false;
  capture.mode = mode;
  capture.thread = std::this_thread::get_id();
  return success_if(capture.stream.exchange(stream) == nullptr);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = nullptr;
  if (capture.stream.exchange(nullptr) != stream) return CUDA_ERROR_ILLEGAL_STATE;
  return success_if(!capture.is_broken, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  constexpr std::uint32_t fatbin_magic = 0xba55ed50;
  *module = reinterpret_cast<CUmodule>(&context());
  return success_if(std::memcmp(image, &fatbin_magic, 4) == 0, CUDA_ERROR_INVALID_IMAGE);
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  const std::string_view text = name;
  const bool is_plain = text == "shoal_move" || text.starts_with("shoal_reduce");
  *function = reinterpret_cast<CUfunction>(new Function{find_kernel(text), !is_plain});
  return success_if(find_kernel(text) != nullptr, CUDA_ERROR_NOT_FOUND);
}

CUresult cuLaunchKernel(CUfunction handle, unsigned columns, unsigned rows, unsigned layers,
                        unsigned width, unsigned height, unsigned depth, unsigned, CUstream stream,
                        void** arguments, void**) {
  if (columns == 0 || rows == 0 || width != block_threads || layers * height * depth != 1) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const Function& function = *reinterpret_cast<Function*>(handle);
  return in_context([&] {
    if (function.is_fused) {
      FusedKernelArgs args = *static_cast<FusedKernelArgs*>(arguments[0]);
      for (FusedRankArgs& rank : args.ranks) {
        for (std::byte*& buffer : rank.buffers) buffer = behind(buffer);
      }
      args.cancellation.word = behind(args.cancellation.word);
      return gpu().run(real(stream), function.kernel, {columns, rows}, args);
    }
    KernelArgs args = *static_cast<KernelArgs*>(arguments[0]);
    for (std::byte*& pointer : args.pointers) pointer = behind(pointer);
    args.cancellation.word = behind(args.cancellation.word);
    gpu().run(real(stream), function.kernel, {columns, rows}, args);
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return in_context([&] { gpu().add(real(stream), [=] { function(argument); }); });
}

// Of memory that it does not know, this call gives zeros and no error.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* names, void** values,
                                CUdeviceptr address) {
  const auto found = (address & device_bit) != 0 ? gpu().find(real(address)) : std::nullopt;
  const DeviceAllocation block = found.value_or(DeviceAllocation{});
  for (unsigned i = 0; i < count; ++i) {
    const auto give = [&](auto value) { std::memcpy(values[i], &value, sizeof value); };
    switch (names[i]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        give(found ? unsigned{CU_MEMORYTYPE_DEVICE} : 0U);
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: give(0); break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: give(found ? shown(block.base) : 0); break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE: give(block.bytes); break;
      case CU_POINTER_ATTRIBUTE_BUFFER_ID: give(block.id); break;
      case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: give(block.shareable); break;
      default: return CUDA_ERROR_NOT_SUPPORTED;
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return in_context([&] { *free = gpu().capacity().free, *total = gpu().capacity().total; });
}
CUresult cuMemAlloc(CUdeviceptr* memory, std::size_t bytes) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  return unless_capturing([&] { *memory = shown(gpu().allocate(bytes, MemoryKind::device)); });
}
CUresult cuMemAllocAsync(CUdeviceptr* memory, std::size_t bytes, CUstream) {
  return *memory = shown(gpu().allocate_unshareable(bytes)), CUDA_SUCCESS;
}
CUresult cuMemHostAlloc(void** memory, std::size_t bytes, unsigned) {
  return unless_capturing([&] { *memory = gpu().allocate(bytes, MemoryKind::pinned_host); });
}
CUresult cuMemFree(CUdeviceptr memory) { return release(real(memory)); }
CUresult cuMemFreeHost(void* memory) { return release(static_cast<std::byte*>(memory)); }
CUresult cuMemHostRegister(void* pages, std::size_t bytes, unsigned) {
  if (lacks("host_register")) return CUDA_ERROR_NOT_SUPPORTED;
  if (lacks("shared_memory_register") && bytes > 4096) return CUDA_ERROR_INVALID_VALUE;
  return unless_capturing([&] { gpu().pin(static_cast<std::byte*>(pages), bytes); });
}
CUresult cuMemHostUnregister(void* pages) {
  return unless_capturing([&] { gpu().unpin(static_cast<std::byte*>(pages)); });
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned) {
  return in_context([&] { *address = shown(static_cast<std::byte*>(memory)); });
}
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return in_context([&] { gpu().copy(real(stream), real(from), real(to), bytes); });
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t bytes, CUstream stream) {
  if ((to & device_bit) == 0) return CUDA_ERROR_INVALID_VALUE;
  return in_context([&] { gpu().fill(real(stream), real(to), std::byte{value}, bytes); });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr base) {
  return in_context(
      [&] { *handle = std::bit_cast<CUipcMemHandle>(gpu().share(real(base)).value()); });
}
CUresult cuIpcOpenMemHandle(CUdeviceptr* base, CUipcMemHandle handle, unsigned) {
  std::byte* opened = nullptr;
  const CUresult result =
      unless_capturing([&] { opened = gpu().open(std::bit_cast<IpcHandle>(handle)); });
  *base = shown(opened);
  return result != CUDA_SUCCESS ? result : success_if(opened != nullptr);
}
CUresult cuIpcCloseMemHandle(CUdeviceptr base) {
  return unless_capturing([&] { gpu().close(real(base)); });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned, int) {
  return in_context([&] { *stream = gpu().make_stream(); });
}
CUresult cuStreamDestroy(CUstream stream) {
  return in_context([&] { gpu().destroy(stream); });
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = capture.stream == real(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                           : CU_STREAM_CAPTURE_STATUS_NONE;
  return in_context([&] { gpu().is_capturing(real(stream)); });
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return in_context([&] { gpu().wait(real(stream), event); });
}
CUresult cuStreamSynchronize(CUstream stream) {
  return unless_capturing([&] { gpu().synchronize(real(stream)); });
}
CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* steps,
                            unsigned) {
  if (lacks("memory_operations")) return CUDA_ERROR_NOT_SUPPORTED;
  return in_context([&] {
    for (const CUstreamBatchMemOpParams& step : std::span(steps, count)) {
      if (step.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32) {
        const Flag flag{real(step.writeValue.address), step.writeValue.value};
        gpu().signal(real(stream), {}, {&flag, 1});
      } else {
        const Flag flag{real(step.waitValue.address), step.waitValue.value};
        gpu().signal(real(stream), {&flag, 1}, {});
      }
    }
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return in_context([&] { *event = gpu().make_event(); });
}
CUresult cuEventDestroy(CUevent event) {
  return in_context([&] { gpu().destroy(event); });
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return in_context([&] { gpu().record(real(stream), event); });
}
CUresult cuEventSynchronize(CUevent event) {
  return unless_capturing([&] { gpu().synchronize(event); });
}
CUresult cuEventQuery(CUevent event) {
  bool has_passed = false;
  const CUresult result = unless_capturing([&] { has_passed = gpu().has_passed(event); });
  return result != CUDA_SUCCESS ? result : success_if(has_passed, CUDA_ERROR_NOT_READY);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

// Lets the tests ask what a real driver cannot tell.
extern "C" [[gnu::visibility("default")]] int stand_in_undefined_frees() {
  return static_cast<int>(gpu().undefined_frees);
}
