// The registry of memory from `aclrtMalloc`, `aclrtMallocHost` and `aclrtReserveMemAddress`. Any
// thread may use it.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "acl/stream.hpp"
#include "shoal/chip.hpp"

namespace shoal::ascend {

// An allocation, or with no back end, the gap between two.
struct MemoryRegion {
  // The last two are parts of a reservation. Adjacent mappings on one device are one region.
  enum class Kind : std::uint8_t { allocated, mapped, unmapped };

  bool holds(std::uintptr_t address) const { return begin <= address && address < end; }

  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  DeviceBackend* backend = nullptr;
  int device = DeviceBackend::host;
  Kind kind = Kind::allocated;
};

void* allocate_memory(DeviceBackend& backend, std::size_t bytes, int device);
// Never waits. Memory that a stream may still use is kept for a later `release_freed_memory`.
void free_memory(void* memory, bool is_host);
void release_freed_memory();
MemoryRegion find_region(const void* address);
// Replaces all that is known of a reservation's addresses.
void set_regions(AddressRange reservation, std::span<const MemoryRegion> regions);

// Refuses a buffer that is null or unmapped, or that runs past the end of the region in which it
// starts. Given a chip, it also refuses host memory, and unless `device` is `host`, another
// device's.
AddressRange checked_buffer(std::string_view name, const void* data, std::size_t bytes,
                            const Chip* chip = nullptr, int device = DeviceBackend::host);

}  // namespace shoal::ascend
