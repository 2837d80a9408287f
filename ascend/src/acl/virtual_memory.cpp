#include "acl/virtual_memory.hpp"

#include <sys/mman.h>

#include <bit>
#include <map>
#include <system_error>

#include "acl/allocations.hpp"
#include "acl/context.hpp"
#include "settings.hpp"

namespace shoal::ascend {
namespace {

// A huge page.
constexpr std::size_t granule_bytes = 2 << 20;
// No address space is larger, and no sum of sizes can then overflow.
constexpr std::size_t max_virtual_bytes = std::size_t{1} << 56;
constexpr int reserve_flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

std::uintptr_t number_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }
void* pointer_to(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

std::size_t whole_granules(std::size_t bytes) {
  if (bytes == 0) refuse(codes::invalid, "the size is 0.");
  if (bytes > max_virtual_bytes) refuse(codes::memory, "the size is {}; was it negative?", bytes);
  return (bytes + granule_bytes - 1) / granule_bytes * granule_bytes;
}

void* checked_mapping(void* result, std::string_view verb, std::size_t bytes) {
  if (result != MAP_FAILED) return result;
  refuse(codes::memory, "cannot {} {} bytes: {}.", verb, bytes,
         std::generic_category().message(errno));
}

void check_is_on_cpu() {
  if (&chosen_backend() == &cpu_backend()) return;
  refuse(codes::unsupported, "virtual memory is supported only with SHOAL_DEVICE=cpu.");
}

// Returns the device that the properties name.
int checked_location(const aclrtPhysicalMemProp* given) {
  const aclrtPhysicalMemProp& prop = require(given, "prop");
  check_is_on_cpu();
  check_enum(prop.handleType, ACL_MEM_HANDLE_TYPE_NONE, "aclrtMemHandleType");
  check_enum(prop.allocationType, ACL_MEM_ALLOCATION_TYPE_PINNED, "aclrtMemAllocationType");
  check_enum(prop.memAttr, ACL_HBM_MEM_NORMAL, "aclrtMemAttr");
  check_enum(prop.location.type, ACL_MEM_LOCATION_TYPE_DEVICE, "aclrtMemLocationType");
  if (prop.location.type == ACL_MEM_LOCATION_TYPE_HOST) return DeviceBackend::host;
  const int device = static_cast<int>(prop.location.id);
  check_device(device);
  return device;
}

// Shared pages, which mremap can show at a second address. Unlike a memfd they take no descriptor,
// and allocators make thousands of these.
struct PhysicalMemory {
  static constexpr std::string_view kind = "handle of physical memory";

  PhysicalMemory(std::size_t bytes, int device)
      : bytes(bytes),
        device(device),
        pages(checked_mapping(
            mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0),
            "allocate", bytes)) {
    // A forked child would otherwise write to its parent's buffers.
    madvise(pages, bytes, MADV_DONTFORK);
  }
  PhysicalMemory(const PhysicalMemory&) = delete;
  ~PhysicalMemory() { munmap(pages, bytes); }

  const std::size_t bytes;
  const int device;
  void* const pages;
};

class Reservations {
 public:
  static Reservations& instance() {
    static Reservations& reservations = *new Reservations;
    return reservations;
  }

  void* reserve(std::size_t bytes, std::size_t alignment, void* hint) {
    const std::size_t padded = bytes + alignment;
    const std::uintptr_t first = number_of(
        checked_mapping(mmap(hint, padded, PROT_NONE, reserve_flags, -1, 0), "reserve", bytes));
    const std::uintptr_t begin = (first + alignment - 1) / alignment * alignment;
    if (begin != first) munmap(pointer_to(first), begin - first);
    munmap(pointer_to(begin + bytes), first + alignment - begin);
    const std::lock_guard lock(mutex_);
    publish(by_begin_[begin] = {{pointer_to(begin), bytes}, {}});
    return pointer_to(begin);
  }

  void release(void* address) {
    const std::lock_guard lock(mutex_);
    const auto found = by_begin_.find(number_of(address));
    if (found == by_begin_.end()) {
      refuse(codes::unusable, "{} did not come from aclrtReserveMemAddress, or was released.",
             address);
    }
    const auto& [range, mappings] = found->second;
    if (!mappings.empty()) {
      refuse(codes::unusable, "memory is still mapped at {}. Call aclrtUnmapMem first.",
             pointer_to(mappings.begin()->first));
    }
    set_regions(range, {});
    munmap(address, range.end - range.begin);
    by_begin_.erase(found);
  }

  void check_holds(const void* address, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    holder_of(address, bytes);
  }

  void map(void* address, std::size_t bytes, std::size_t offset, aclrtDrvMemHandle handle) {
    const auto memory = object_of<PhysicalMemory>(handle);
    if (offset > memory->bytes || bytes > memory->bytes - offset) {
      refuse(codes::unusable, "{} bytes from offset {} do not fit physical memory of {}.", bytes,
             offset, memory->bytes);
    }
    const std::lock_guard lock(mutex_);
    Reservation& reservation = holder_of(address, bytes);
    const AddressRange range(address, bytes);
    if (range.begin % granule_bytes != 0 || offset % granule_bytes != 0) {
      refuse(codes::invalid,
             "the address {} and the offset {} must be multiples of the granularity, {}.", address,
             offset, granule_bytes);
    }
    const auto after = reservation.mappings.lower_bound(range.end);
    if (after != reservation.mappings.begin() && std::prev(after)->second.end > range.begin) {
      refuse(codes::unusable, "memory is already mapped at {}.",
             pointer_to(std::prev(after)->first));
    }
    checked_mapping(mremap(static_cast<std::byte*>(memory->pages) + offset, 0, bytes,
                           MREMAP_MAYMOVE | MREMAP_FIXED, address),
                    "map", bytes);
    reservation.mappings[range.begin] = {range.end, offset, handle, memory->device};
    publish(reservation);
  }

  bool is_mapped_to(const void* address, std::size_t bytes, std::size_t offset,
                    aclrtDrvMemHandle handle) {
    const std::lock_guard lock(mutex_);
    const auto& mappings = holder_of(address, bytes).mappings;
    const AddressRange range(address, bytes);
    const auto after = mappings.upper_bound(range.begin);
    if (after == mappings.begin()) return false;
    const auto& [begin, mapping] = *std::prev(after);
    return mapping.handle == handle && range.end <= mapping.end &&
           mapping.offset + (range.begin - begin) == offset;
  }

  AddressRange mapping_at(void* address) {
    const std::lock_guard lock(mutex_);
    return mapping_in(holder_of(address, 1), address);
  }

  void unmap(void* address) {
    const std::lock_guard lock(mutex_);
    Reservation& reservation = holder_of(address, 1);
    const AddressRange range = mapping_in(reservation, address);
    const std::size_t bytes = range.end - range.begin;
    checked_mapping(mmap(address, bytes, PROT_NONE, reserve_flags | MAP_FIXED, -1, 0), "unmap",
                    bytes);
    reservation.mappings.erase(range.begin);
    publish(reservation);
  }

 private:
  // The kernel keeps its pages, even once the handle has been freed.
  struct Mapping {
    std::uintptr_t end;
    std::size_t offset;
    aclrtDrvMemHandle handle;
    int device;
  };
  struct Reservation {
    AddressRange range;
    std::map<std::uintptr_t, Mapping> mappings;  // By their first addresses.
  };

  Reservation& holder_of(const void* address, std::size_t bytes) {
    if (address == nullptr) refuse(codes::null, "the pointer is null.");
    const auto after = by_begin_.upper_bound(number_of(address));
    if (after == by_begin_.begin() || std::prev(after)->second.range.end <= number_of(address)) {
      refuse(codes::unusable, "{} is not an address from aclrtReserveMemAddress.", address);
    }
    Reservation& found = std::prev(after)->second;
    if (const std::size_t room = found.range.end - number_of(address); bytes > room) {
      refuse(codes::unusable, "the size is {}, but the reservation has only {} bytes from {} on.",
             bytes, room, address);
    }
    return found;
  }

  static AddressRange mapping_in(const Reservation& reservation, void* address) {
    const auto found = reservation.mappings.find(number_of(address));
    if (found == reservation.mappings.end()) {
      refuse(codes::unusable, "no mapping starts at {}.", address);
    }
    return {address, found->second.end - found->first};
  }

  // Tells the checks of buffers which parts are mapped.
  static void publish(const Reservation& reservation) {
    using Kind = MemoryRegion::Kind;
    std::vector<MemoryRegion> regions;
    std::uintptr_t reached = reservation.range.begin;
    const auto extend_to = [&](std::uintptr_t end, int device, Kind kind) {
      if (end == reached) return;
      if (regions.empty() || regions.back().kind != kind || regions.back().device != device) {
        regions.push_back({reached, end, &cpu_backend(), device, kind});
      }
      regions.back().end = reached = end;
    };
    for (const auto& [begin, mapping] : reservation.mappings) {
      extend_to(begin, DeviceBackend::host, Kind::unmapped);
      extend_to(mapping.end, mapping.device, Kind::mapped);
    }
    extend_to(reservation.range.end, DeviceBackend::host, Kind::unmapped);
    set_regions(reservation.range, regions);
  }

  std::mutex mutex_;
  std::map<std::uintptr_t, Reservation> by_begin_;
};

}  // namespace

AddressRange checked_reserved(const void* address, std::size_t bytes) {
  if (bytes == 0) refuse(codes::invalid, "the size is 0.");
  Reservations::instance().check_holds(address, bytes);
  return {address, bytes};
}

void map_memory(void* address, std::size_t bytes, std::size_t offset, aclrtDrvMemHandle handle) {
  Reservations::instance().map(address, whole_granules(bytes), offset, handle);
}

bool is_mapped_to(const void* address, std::size_t bytes, std::size_t offset,
                  aclrtDrvMemHandle handle) {
  return Reservations::instance().is_mapped_to(address, bytes, offset, handle);
}

// Unlike a free it cannot be put off, since the program may map other memory there next.
void unmap_memory(void* address) {
  const AddressRange range = Reservations::instance().mapping_at(address);
  for (const auto& stream : AclStream::all()) {
    if (has_ended(stream->end_of_use(range),
                  stream->has_timed_out() ? Seconds(0) : Seconds::max())) {
      continue;
    }
    refuse(codes::unusable,
           "a stream that timed out has work that may use this memory. Destroy the stream first.");
  }
  Reservations::instance().unmap(address);
}

}  // namespace shoal::ascend

using namespace shoal::ascend;

aclError aclrtReserveMemAddress(void** pointer, size_t size, size_t alignment, void* expected,
                                uint64_t /*flags*/) {
  return acl_call(__func__, [&] {
    require(pointer, "pointer");
    check_is_on_cpu();
    if (alignment != 0 && (!std::has_single_bit(alignment) || alignment > max_virtual_bytes)) {
      refuse(codes::invalid, "the alignment is {}, but must be 0 or a power of two.", alignment);
    }
    *pointer = Reservations::instance().reserve(whole_granules(size),
                                                std::max(alignment, granule_bytes), expected);
  });
}

aclError aclrtReleaseMemAddress(void* pointer) {
  return acl_call(__func__, [&] {
    if (pointer == nullptr) refuse(codes::null, "the pointer is null.");
    Reservations::instance().release(pointer);
  });
}

aclError aclrtMallocPhysical(aclrtDrvMemHandle* handle, size_t size,
                             const aclrtPhysicalMemProp* prop, uint64_t /*flags*/) {
  return acl_call(__func__, [&] {
    require(handle, "handle");
    const int device = checked_location(prop);
    *handle = shoal::HandleTable<PhysicalMemory>::add(
        std::make_shared<PhysicalMemory>(whole_granules(size), device));
  });
}

aclError aclrtFreePhysical(aclrtDrvMemHandle handle) {
  return acl_call(__func__, [&] { remove_object<PhysicalMemory>(handle); });
}

aclError aclrtMapMem(void* pointer, size_t size, size_t offset, aclrtDrvMemHandle handle,
                     uint64_t /*flags*/) {
  return acl_call(__func__, [&] { map_memory(pointer, size, offset, handle); });
}

aclError aclrtUnmapMem(void* pointer) {
  return acl_call(__func__, [&] { unmap_memory(pointer); });
}

aclError aclrtMemGetAllocationGranularity(aclrtPhysicalMemProp* prop,
                                          aclrtMemGranularityOptions option, size_t* granularity) {
  return acl_call(__func__, [&] {
    require(granularity, "granularity");
    checked_location(prop);
    check_enum(option, ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED, "aclrtMemGranularityOptions");
    *granularity = granule_bytes;
  });
}
