// A libcuda.so.1 with one `HostDevice`. With it, whole programs take their CUDA paths unchanged on
// a machine that has no GPU. It follows CUDA's manual, and so cannot show where a real one differs.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <bit>
#include <cstring>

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

CUresult release(std::byte* memory) {
  return in_context([&] {
    gpu().drain();
    gpu().free(memory, Residence::device);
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
CUresult cuCtxSynchronize() {
  return in_context([] { gpu().drain(); });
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
      FusedTable table = *static_cast<FusedTable*>(arguments[0]);
      for (FusedTable::Rank& rank : table.ranks) {
        for (std::byte*& buffer : rank.buffers) buffer = behind(buffer);
      }
      return gpu().run(real(stream), function.kernel, {columns, rows}, table);
    }
    Table table = *static_cast<Table*>(arguments[0]);
    for (std::byte*& pointer : table.pointers) pointer = behind(pointer);
    gpu().run(real(stream), function.kernel, {columns, rows}, table);
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return in_context([&] { gpu().add(real(stream), [=] { function(argument); }); });
}

// Of memory that it does not know, this call gives zeros and no error.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* names, void** values,
                                CUdeviceptr address) {
  const auto found = (address & device_bit) != 0 ? gpu().find(real(address)) : std::nullopt;
  const Allocation block = found.value_or(Allocation{});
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
  return in_context([&] { *memory = shown(gpu().allocate(bytes, Residence::device)); });
}
CUresult cuMemAllocAsync(CUdeviceptr* memory, std::size_t bytes, CUstream) {
  return *memory = shown(gpu().allocate_unshareable(bytes)), CUDA_SUCCESS;
}
CUresult cuMemHostAlloc(void** memory, std::size_t bytes, unsigned) {
  return in_context([&] { *memory = gpu().allocate(bytes, Residence::pinned_host); });
}
CUresult cuMemFree(CUdeviceptr memory) { return release(real(memory)); }
CUresult cuMemFreeHost(void* memory) { return release(static_cast<std::byte*>(memory)); }
CUresult cuMemHostRegister(void*, std::size_t, unsigned) {
  return in_context([] {});
}
CUresult cuMemHostUnregister(void*) {
  return in_context([] {});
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
      in_context([&] { opened = gpu().open(std::bit_cast<IpcHandle>(handle)); });
  *base = shown(opened);
  return result != CUDA_SUCCESS ? result : success_if(opened != nullptr);
}
CUresult cuIpcCloseMemHandle(CUdeviceptr base) {
  return in_context([&] { gpu().close(real(base)); });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned, int) {
  return in_context([&] { *stream = gpu().make_stream(); });
}
CUresult cuStreamDestroy(CUstream stream) {
  return in_context([&] { gpu().destroy(stream); });
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return in_context([&] { gpu().is_capturing(real(stream)); });
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return in_context([&] { gpu().wait(real(stream), event); });
}
CUresult cuStreamSynchronize(CUstream stream) {
  return in_context([&] { gpu().synchronize(real(stream)); });
}
CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* steps,
                            unsigned) {
  return in_context([&] {
    for (const CUstreamBatchMemOpParams& step : std::span(steps, count)) {
      if (step.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32) {
        const Flag flag{real(step.writeValue.address), step.writeValue.value};
        gpu().raise(real(stream), {&flag, 1});
      } else {
        const Flag flag{real(step.waitValue.address), step.waitValue.value};
        gpu().wait(real(stream), {&flag, 1});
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
  return in_context([&] { gpu().synchronize(event); });
}
CUresult cuEventQuery(CUevent event) {
  bool has_passed = false;
  const CUresult result = in_context([&] { has_passed = gpu().has_passed(event); });
  return result != CUDA_SUCCESS ? result : success_if(has_passed, CUDA_ERROR_NOT_READY);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
