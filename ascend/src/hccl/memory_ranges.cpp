// HCCL's functions that register memory with a communicator: ranges, and symmetric windows.
#include "hccl/memory_ranges.hpp"

#include "acl/allocations.hpp"
#include "acl/context.hpp"
#include "acl/virtual_memory.hpp"
#include "hccl/communicator.hpp"

namespace shoal::ascend {
namespace {

// No function takes a window but the one that ends it: calls are given the addresses inside it.
struct SymmetricWindow {
  static constexpr std::string_view kind = "window";
};

void check_is_window_memory(const Comm& comm, void* address, std::size_t bytes) {
  if (bytes == 0) refuse(codes::invalid, "the size is 0.");
  checked_buffer("the window", address, bytes, comm.chip, comm.device);
  if (find_region(address).device != DeviceBackend::host || has_framework_device()) return;
  refuse(codes::unusable, "the window is not device memory from aclrtMapMem or aclrtMalloc.");
}

}  // namespace

void MemoryRanges::set(void* base, std::size_t bytes) {
  const AddressRange range = checked_reserved(base, bytes);
  const std::lock_guard lock(mutex_);
  for (const auto& [begin, other] : ranges_) {
    if (other.overlaps(range)) refuse(codes::unusable, "it overlaps the range set at {}.", begin);
  }
  ranges_[base] = range;
}

void MemoryRanges::unset(void* base) {
  if (base == nullptr) refuse(codes::null, "the pointer is null.");
  const std::lock_guard lock(mutex_);
  const auto found = ranges_.find(base);
  if (found == ranges_.end())
    refuse(codes::unusable, "no range of the communicator starts at {}.", base);
  const auto part = active_.lower_bound(base);
  if (part != active_.end() && part->second.range.overlaps(found->second)) {
    refuse(codes::unusable, "the memory at {} is active. Call HcclCommDeactivateCommMemory first.",
           part->first);
  }
  ranges_.erase(found);
}

void MemoryRanges::activate(void* address, std::size_t bytes, std::size_t offset,
                            aclrtDrvMemHandle handle) {
  const AddressRange range = checked_reserved(address, bytes);
  const std::lock_guard lock(mutex_);
  const auto after = ranges_.upper_bound(address);
  if (after == ranges_.begin() || std::prev(after)->second.end < range.end) {
    refuse(codes::unusable,
           "the {} bytes at {} are not inside a range from HcclCommSetMemoryRange.", bytes,
           address);
  }
  for (const auto& [begin, part] : active_) {
    if (part.range.overlaps(range))
      refuse(codes::unusable, "the memory at {} is already active.", begin);
  }
  const bool needs_mapping = !is_mapped_to(address, bytes, offset, handle);
  if (needs_mapping) map_memory(address, bytes, offset, handle);
  active_[address] = {range, needs_mapping};
}

void MemoryRanges::deactivate(void* address) {
  if (address == nullptr) refuse(codes::null, "the pointer is null.");
  const std::lock_guard lock(mutex_);
  const auto found = active_.find(address);
  if (found == active_.end()) refuse(codes::unusable, "no active memory starts at {}.", address);
  if (found->second.owns_mapping && find_region(address).kind == MemoryRegion::Kind::mapped) {
    unmap_memory(address);
  }
  active_.erase(found);
}

}  // namespace shoal::ascend

using namespace shoal::ascend;

HcclResult HcclCommSetMemoryRange(HcclComm comm, void* base, size_t size, size_t /*alignment*/,
                                  uint64_t /*flags*/) {
  return hccl_call(__func__, [&] { object_of<Comm>(comm)->memory_ranges.set(base, size); });
}

HcclResult HcclCommUnsetMemoryRange(HcclComm comm, void* base) {
  return hccl_call(__func__, [&] { object_of<Comm>(comm)->memory_ranges.unset(base); });
}

HcclResult HcclCommActivateCommMemory(HcclComm comm, void* pointer, size_t size, size_t offset,
                                      aclrtDrvMemHandle handle, uint64_t /*flags*/) {
  return hccl_call(__func__, [&] {
    object_of<Comm>(comm)->memory_ranges.activate(pointer, size, offset, handle);
  });
}

HcclResult HcclCommDeactivateCommMemory(HcclComm comm, void* pointer) {
  return hccl_call(__func__, [&] { object_of<Comm>(comm)->memory_ranges.deactivate(pointer); });
}

HcclResult HcclCommSymWinRegister(HcclComm comm, void* pointer, uint64_t size,
                                  HcclCommSymWindow* window, uint32_t /*flag*/) {
  return hccl_call(__func__, [&] {
    require(window, "window");
    check_is_window_memory(*object_of<Comm>(comm), pointer, size);
    *window = shoal::HandleTable<SymmetricWindow>::add(std::make_shared<SymmetricWindow>());
  });
}

HcclResult HcclCommSymWinDeregister(HcclCommSymWindow window) {
  return hccl_call(__func__, [&] { remove_object<SymmetricWindow>(window); });
}
