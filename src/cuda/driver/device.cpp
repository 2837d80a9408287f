// Implements `DeviceApi` with the CUDA driver.
#include "cuda/device_api.hpp"

#include <bit>
#include <map>
#include <mutex>
#include <string>

#include "base/fail.hpp"
#include "base/log.hpp"
#include "cuda/driver/context.hpp"
#include "cuda/driver/flags.hpp"
#include "cuda/weak_cache.hpp"

asm(".pushsection .rodata\n"
    ".balign 16\n"
    "shoal_cuda_kernels:\n"
    ".incbin \"" SHOAL_KERNEL_IMAGE
    "\"\n"
    ".popsection");
extern "C" [[gnu::visibility("hidden")]] const char shoal_cuda_kernels[];

namespace shoal::detail::gpu {
namespace {

class CudaDevice final : public DeviceApi {
 public:
  explicit CudaDevice(int number) : number_(number), context_(number) {}

  ~CudaDevice() override {
    if (module_ != nullptr) context_.call(cu_.cuModuleUnload, module_);
    for (const auto& [uuid, peer] : peers_) {
      if (peer) cu_.relaxed(cu_.cuDevicePrimaryCtxRelease, *peer);
    }
  }

  // Loads all kernels now: loading one may wait for the whole device, which no call should do.
  void load_kernels() {
    cu_.check(context_.call(cu_.cuModuleLoadData, &module_, shoal_cuda_kernels),
              "load Shoal's kernels");
    const auto load = [&](CUfunction& kernel, const std::string& name) {
      cu_.check(context_.call(cu_.cuModuleGetFunction, &kernel, module_, name.c_str()),
                "load " + name);
    };
    load(move_, "shoal_move");
    for (int type = 0; type < data_type_count; ++type) {
      const std::string name(to_string(DataType(type)));
      load(reduce_.at(type), "shoal_reduce_" + name);
      load(gather_add_.at(type), "shoal_gather_add_" + name);
      if (is_float(DataType(type)) && DataType(type) != DataType::float64) {
        load(normalize_.at(type), "shoal_normalize_" + name);
      }
    }
  }

  Uuid uuid() const override { return uuid_; }

  bool enable_peer_access(const Uuid& other) override {
    const std::lock_guard lock(mutex_);
    if (!peers_.contains(other)) peers_[other] = enable_access(other);
    return peers_[other].has_value();
  }

  bool is_broken() noexcept override { return context_.is_broken(); }

  std::optional<DeviceAllocation> find(const void* address) override {
    std::array names{
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        CU_POINTER_ATTRIBUTE_BUFFER_ID,        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
    unsigned type = 0;
    int number = -1;
    unsigned shareable = 0;
    DeviceAllocation found{};
    std::array<void*, names.size()> values{&type,        &number,   &found.base,
                                           &found.bytes, &found.id, &shareable};
    cu_.check(context_.call(cu_.cuPointerGetAttributes, names.size(), names.data(), values.data(),
                            on_device(address)),
              "look up a buffer");
    if (type != CU_MEMORYTYPE_DEVICE || number != number_) return std::nullopt;
    found.shareable = shareable != 0;
    return found;
  }

  cuda::Device::Capacity capacity() override {
    cuda::Device::Capacity found{};
    cu_.check(context_.call(cu_.cuMemGetInfo, &found.free, &found.total),
              "ask about the GPU's memory");
    return found;
  }

  std::byte* allocate(std::size_t bytes, MemoryKind kind) override {
    if (kind == MemoryKind::pinned_host) {
      void* memory = nullptr;
      cu_.check(context_.call(cu_.cuMemHostAlloc, &memory, bytes, 0),
                fmt::format("get {} bytes of pinned host memory", bytes));
      return static_cast<std::byte*>(memory);
    }
    CUdeviceptr memory = 0;
    cu_.check(context_.call(cu_.cuMemAlloc, &memory, bytes),
              fmt::format("get {} bytes of the memory of GPU {}", bytes, number_));
    return on_host(memory);
  }

  void free(std::byte* memory, MemoryKind kind) noexcept override {
    if (kind == MemoryKind::pinned_host) {
      context_.call(cu_.cuMemFreeHost, memory);
    } else {
      context_.call(cu_.cuMemFree, on_device(memory));
    }
  }

  std::optional<IpcHandle> share(std::byte* base) override {
    CUipcMemHandle handle{};
    if (!allowed(context_.call(cu_.cuIpcGetMemHandle, &handle, on_device(base)),
                 "share device memory")) {
      return std::nullopt;
    }
    return std::bit_cast<IpcHandle>(handle);
  }

  std::byte* open(const IpcHandle& handle) override {
    CUdeviceptr base = 0;
    const CUresult result =
        context_.call(cu_.cuIpcOpenMemHandle, &base, std::bit_cast<CUipcMemHandle>(handle),
                      CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    return allowed(result, "open another rank's device memory") ? on_host(base) : nullptr;
  }

  void close(std::byte* base) noexcept override {
    context_.call(cu_.cuIpcCloseMemHandle, on_device(base));
  }

  bool supports_flags() override { return flags_.are_supported(); }
  std::byte* pin(std::byte* pages, std::size_t bytes) override { return flags_.pin(pages, bytes); }
  void unpin(std::byte* pages) noexcept override { flags_.unpin(pages); }

  // The stream has the highest priority, since peers wait for its kernels.
  Stream make_stream() override {
    int lowest = 0;
    int highest = 0;
    cu_.check(context_.call(cu_.cuCtxGetStreamPriorityRange, &lowest, &highest), "create a stream");
    Stream stream = nullptr;
    cu_.check(
        context_.call(cu_.cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, highest),
        "create a stream");
    return stream;
  }

  void destroy(Stream stream) noexcept override { context_.call(cu_.cuStreamDestroy, stream); }

  bool is_capturing(Stream stream) override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cu_.check(context_.call(cu_.cuStreamIsCapturing, stream, &status), "use the stream");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  Event make_event() override {
    Event event = nullptr;
    cu_.check(context_.call(cu_.cuEventCreate, &event, CU_EVENT_DISABLE_TIMING), "create an event");
    return event;
  }

  void destroy(Event event) noexcept override { context_.call(cu_.cuEventDestroy, event); }

  bool has_passed(Event event) override {
    const CUresult result = context_.call(cu_.cuEventQuery, event);
    if (result != CUDA_ERROR_NOT_READY) cu_.check(result, "ask the GPU");
    return result == CUDA_SUCCESS;
  }

  void record(Stream stream, Event event) override {
    cu_.check(context_.call(cu_.cuEventRecord, event, stream), "record an event");
  }

  void wait(Stream stream, Event event) override {
    cu_.check(context_.call(cu_.cuStreamWaitEvent, stream, event, 0), "make a stream wait");
  }

  void signal(Stream stream, std::span<const Flag> awaited,
              std::span<const Flag> written) override {
    cu_.check(flags_.signal(stream, awaited, written), "signal between processes");
  }

  void copy(Stream stream, const std::byte* from, std::byte* to, std::size_t bytes) override {
    cu_.check(context_.call(cu_.cuMemcpyAsync, on_device(to), on_device(from), bytes, stream),
              "copy to or from the GPU");
  }

  void fill(Stream stream, std::byte* to, std::byte value, std::size_t bytes) override {
    cu_.check(context_.call(cu_.cuMemsetD8Async, on_device(to), static_cast<unsigned char>(value),
                            bytes, stream),
              "fill device memory");
  }

  void launch(Stream stream, const KernelArgs& args) override {
    const bool reduces = args.items[0].kind == WorkItem::Kind::reduce;
    launch(stream, reduces ? reduce_.at(static_cast<int>(args.type)) : move_, grid_of(args), &args);
  }

  void launch(Stream stream, const FusedKernelArgs& args) override {
    const auto& kernels = args.normalizes ? normalize_ : gather_add_;
    launch(stream, kernels.at(static_cast<int>(args.type)), grid_of(args), &args);
  }

  void synchronize(Stream stream) override {
    cu_.check(context_.call(cu_.cuStreamSynchronize, stream), "wait for the GPU");
  }

  void synchronize(Event event) override {
    cu_.check(context_.call(cu_.cuEventSynchronize, event), "wait for the GPU");
  }

 private:
  void launch(Stream stream, CUfunction kernel, LaunchGrid grid, const void* args) {
    void* argument = const_cast<void*>(args);
    cu_.check(context_.call(cu_.cuLaunchKernel, kernel, grid.columns, grid.rows, 1, block_threads,
                            1, 1, 0, stream, &argument, nullptr),
              "launch a kernel");
  }

  // Whether an IPC call worked. If the system refused it, warns once, since the fallback is slow.
  bool allowed(CUresult result, std::string_view action) {
    try {
      cu_.check(result, action);
      return true;
    } catch (const Error& error) {
      if (result == CUDA_ERROR_OUT_OF_MEMORY || is_broken()) throw;
      std::call_once(warned_, [&] {
        warn(fmt::format("{} Such calls go through host memory.", error.what()));
      });
      return false;
    }
  }

  Uuid uuid_of(CUdevice device) const {
    CUuuid uuid{};
    cu_.check(cu_.cuDeviceGetUuid(&uuid, device), "identify a GPU");
    return std::bit_cast<Uuid>(uuid);
  }

  // Returns the peer GPU, with its context retained, or nothing if it is hidden or out of reach.
  std::optional<CUdevice> enable_access(const Uuid& other) {
    for (int number = 0; number < cuda::device_count(); ++number) {
      CUdevice peer = 0;
      cu_.check(cu_.cuDeviceGet(&peer, number), "find a GPU");
      if (uuid_of(peer) != other) continue;
      int possible = 0;
      cu_.check(cu_.cuDeviceCanAccessPeer(&possible, context_.device(), peer),
                "ask about peer access");
      CUcontext theirs = nullptr;
      if (possible == 0 || cu_.relaxed(cu_.cuDevicePrimaryCtxRetain, &theirs, peer) != CUDA_SUCCESS)
        break;
      const CUresult result = context_.call(cu_.cuCtxEnablePeerAccess, theirs, 0);
      if (result == CUDA_SUCCESS || result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) return peer;
      cu_.relaxed(cu_.cuDevicePrimaryCtxRelease, peer);
    }
    return std::nullopt;
  }

  const Driver& cu_ = Driver::get();
  int number_;
  PrimaryContext context_;
  StreamFlags flags_{context_};
  Uuid uuid_ = uuid_of(context_.device());
  CUmodule module_ = nullptr;
  CUfunction move_ = nullptr;
  std::array<CUfunction, data_type_count> reduce_{};
  std::array<CUfunction, data_type_count> gather_add_{};
  std::array<CUfunction, data_type_count> normalize_{};
  std::once_flag warned_;
  std::mutex mutex_;
  std::map<Uuid, std::optional<CUdevice>> peers_;
};

int count_devices() {
  const Driver& cu = Driver::get();
  int count = 0;
  cu.check(cu.cuDeviceGetCount(&count), "count the GPUs");
  return count;
}

}  // namespace

std::shared_ptr<DeviceApi> open_device(int number) {
  if (const int count = count_devices(); number < 0 || number >= count) {
    fail(ErrorCode::invalid_argument, "there is no GPU {}: this process sees {}.", number, count);
  }
  return find_or_make<DeviceApi>(number, [&] {
    auto device = std::make_shared<CudaDevice>(number);
    device->load_kernels();
    return device;
  });
}

}  // namespace shoal::detail::gpu

int shoal::cuda::device_count() {
  try {
    return detail::gpu::count_devices();
  } catch (const Error&) {
    return 0;
  }
}
