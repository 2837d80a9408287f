#include "cuda/driver/flags.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <map>

namespace shoal::detail::gpu {
namespace {

// A pin holds for all of a process's contexts, and the driver does not count pins, so we do.
struct Pins {
  std::mutex mutex;
  std::map<std::byte*, int> counts;
};
Pins& pins() {
  static auto& pins = *new Pins;
  return pins;
}

}  // namespace

bool StreamFlags::are_supported() {
  std::call_once(probed_, [&] { are_supported_ = probe(); });
  return are_supported_;
}

std::byte* StreamFlags::pin(std::byte* pages, std::size_t bytes) {
  std::unique_lock lock(pins().mutex);
  const unsigned how = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  if (!pins().counts.contains(pages) &&
      !works(context_.call(cu_.cuMemHostRegister, pages, bytes, how))) {
    return nullptr;
  }
  ++pins().counts[pages];
  lock.unlock();
  CUdeviceptr address = 0;
  const CUresult result = context_.call(cu_.cuMemHostGetDevicePointer, &address, pages, 0);
  if (result != CUDA_SUCCESS) unpin(pages);
  return works(result) ? on_host(address) : nullptr;
}

void StreamFlags::unpin(std::byte* pages) noexcept {
  const std::lock_guard lock(pins().mutex);
  if (--pins().counts[pages] != 0) return;
  pins().counts.erase(pages);
  context_.call(cu_.cuMemHostUnregister, pages);
}

CUresult StreamFlags::signal(Stream stream, std::span<const Flag> awaited,
                             std::span<const Flag> written) {
  std::array<CUstreamBatchMemOpParams, max_kernel_ranks> steps;
  unsigned count = 0;
  for (const Flag flag : awaited) {
    auto& wait = (steps.at(count++) = {}).waitValue;
    wait.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
    wait.address = on_device(flag.address);
    wait.value = flag.value;
    wait.flags = CU_STREAM_WAIT_VALUE_GEQ;
  }
  for (const Flag flag : written) {
    auto& write = (steps.at(count++) = {}).writeValue;
    write.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
    write.address = on_device(flag.address);
    write.value = flag.value;
  }
  return context_.call(cu_.cuStreamBatchMemOp, stream, count, steps.data(), 0);
}

// No attribute reports the 32-bit stream memory operations of CUDA 12, so this tries them.
bool StreamFlags::probe() {
  for (const CUdevice_attribute attribute :
       {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY,
        CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED}) {
    int value = 0;
    if (!works(cu_.cuDeviceGetAttribute(&value, attribute, context_.device())) || value == 0)
      return false;
  }
  void* page =
      mmap(nullptr, getpagesize(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) return false;
  probe_.page = static_cast<std::byte*>(page);
  probe_.address = pin(probe_.page, getpagesize());
  if (probe_.address == nullptr) return false;
  cu_.check(
      context_.call(cu_.cuStreamCreateWithPriority, &probe_.stream, CU_STREAM_NON_BLOCKING, 0),
      "create a stream");
  const Flag zero{probe_.address, 0};
  return works(signal(probe_.stream, {&zero, 1}, {&zero, 1}));
}

StreamFlags::~StreamFlags() {
  if (probe_.stream != nullptr) {
    context_.call(cu_.cuStreamSynchronize, probe_.stream);
    context_.call(cu_.cuStreamDestroy, probe_.stream);
  }
  if (probe_.address != nullptr) unpin(probe_.page);
  if (probe_.page != nullptr) munmap(probe_.page, getpagesize());
}

// Throws only for a fault, and not for what the system lacks or refuses.
bool StreamFlags::works(CUresult result) const {
  if (result != CUDA_SUCCESS && context_.is_broken()) cu_.check(result, "use the GPU");
  return result == CUDA_SUCCESS;
}

}  // namespace shoal::detail::gpu
