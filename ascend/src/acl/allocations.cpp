#include "acl/allocations.hpp"

#include <array>
#include <list>
#include <map>
#include <shared_mutex>

#include "acl/context.hpp"

namespace shoal::ascend {
namespace {

class Allocations {
 public:
  static Allocations& instance() {
    static Allocations& allocations = *new Allocations;
    return allocations;
  }

  void* allocate(DeviceBackend& backend, std::size_t bytes, int device) {
    if (bytes == 0) refuse(codes::invalid, "the size is 0.");
    release();
    void* memory = nullptr;
    try {
      memory = backend.allocate(bytes, device);
    } catch (const Error& error) {
      refuse(codes::memory, "{}", error.what());
    } catch (const std::bad_alloc&) {
      refuse(codes::memory, "cannot allocate {} bytes.", bytes);
    }
    const AddressRange range(memory, bytes);
    const std::lock_guard lock(mutex_);
    regions_[range.begin] = {range.begin, range.end, &backend, device};
    ++version_;
    return memory;
  }

  void free(void* memory, bool is_host) {
    if (memory == nullptr) refuse(codes::null, "the pointer is null.");
    DeferredFree freed{take(memory, is_host), {}};
    for (const auto& stream : AclStream::all()) {
      freed.uses.push_back(stream->end_of_use({memory, freed.region.end - freed.region.begin}));
    }
    std::unique_lock lock(freed_mutex_);
    freed_.push_back(std::move(freed));
    has_freed_ = true;
    lock.unlock();
    release();
  }

  void release() {
    if (!has_freed_.load(std::memory_order_relaxed)) return;
    const std::lock_guard lock(freed_mutex_);
    freed_.remove_if([](DeferredFree& each) {
      std::erase_if(each.uses, [](const Event& end) { return has_ended(end); });
      if (!each.uses.empty()) return false;
      each.region.backend->deallocate(reinterpret_cast<void*>(each.region.begin),
                                      each.region.device);
      return true;
    });
    has_freed_ = !freed_.empty();
  }

  void replace(AddressRange range, std::span<const MemoryRegion> regions) {
    const std::lock_guard lock(mutex_);
    ++version_;
    regions_.erase(regions_.lower_bound(range.begin), regions_.lower_bound(range.end));
    for (const MemoryRegion& region : regions) regions_[region.begin] = region;
  }

  // Each thread caches a few regions, so that repeated calls take no lock.
  MemoryRegion find(const void* pointer) {
    struct RegionCache {
      std::uint64_t version = 0;
      unsigned next = 0;
      std::array<MemoryRegion, 8> regions{};
    };
    static thread_local RegionCache recent;
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    if (const std::uint64_t version = version_; recent.version != version) recent = {version};
    for (const MemoryRegion& region : recent.regions) {
      if (region.holds(address)) return region;
    }
    return recent.regions[recent.next++ % recent.regions.size()] = search(address);
  }

 private:
  struct DeferredFree {
    MemoryRegion region;
    std::vector<Event> uses;
  };

  MemoryRegion search(std::uintptr_t address) {
    const std::shared_lock lock(mutex_);
    const auto after = regions_.upper_bound(address);
    const MemoryRegion before =
        after == regions_.begin() ? MemoryRegion() : std::prev(after)->second;
    if (before.holds(address)) return before;
    return {before.end, after == regions_.end() ? UINTPTR_MAX : after->first};
  }

  MemoryRegion take(void* memory, bool is_host) {
    const std::lock_guard lock(mutex_);
    const auto found = regions_.find(reinterpret_cast<std::uintptr_t>(memory));
    if (found == regions_.end() || found->second.kind != MemoryRegion::Kind::allocated ||
        (found->second.device == DeviceBackend::host) != is_host) {
      refuse(codes::unusable, "{} did not come from {}, or was already freed.", memory,
             is_host ? "aclrtMallocHost" : "aclrtMalloc");
    }
    ++version_;
    return regions_.extract(found).mapped();
  }

  std::atomic<std::uint64_t> version_{1};
  std::shared_mutex mutex_;
  std::map<std::uintptr_t, MemoryRegion> regions_;
  std::mutex freed_mutex_;
  std::list<DeferredFree> freed_;
  std::atomic<bool> has_freed_{false};
};

}  // namespace

AddressRange checked_buffer(std::string_view name, const void* data, std::size_t bytes,
                            const Chip* chip, int device) {
  if (bytes == 0) return {};
  if (data == nullptr) refuse(codes::null, "{} is null.", name);
  const MemoryRegion region = find_region(data);
  if (region.kind == MemoryRegion::Kind::unmapped) {
    refuse(codes::unusable, "{} is at a reserved address to which no memory is mapped.", name);
  }
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::size_t room = (region.backend != nullptr ? region.end : UINTPTR_MAX) - address;
  if (bytes > room) {
    refuse(codes::unusable, "{} needs {} bytes, but its {} has only {} from there.", name, bytes,
           region.kind == MemoryRegion::Kind::mapped ? "mapping" : "allocation", room);
  }
  // Nothing tells an npu tensor's memory from the host's.
  if (region.backend == nullptr && has_framework_device()) return {data, bytes};
  if (chip != nullptr && region.device == DeviceBackend::host) {
    refuse(
        codes::unusable,
        "{} is a host pointer, or was freed. {}, which SHOAL_SOC names, needs device memory from "
        "aclrtMalloc.",
        name, chip->name);
  }
  if (chip != nullptr && device != DeviceBackend::host && region.device != device) {
    refuse(codes::unusable, "{} is on device {}. {}, which SHOAL_SOC names, needs it on device {}.",
           name, region.device, chip->name, device);
  }
  return {data, bytes};
}

void* allocate_memory(DeviceBackend& backend, std::size_t bytes, int device) {
  return Allocations::instance().allocate(backend, bytes, device);
}
void free_memory(void* memory, bool is_host) { Allocations::instance().free(memory, is_host); }
MemoryRegion find_region(const void* address) { return Allocations::instance().find(address); }
void set_regions(AddressRange reservation, std::span<const MemoryRegion> regions) {
  Allocations::instance().replace(reservation, regions);
}
void release_freed_memory() { Allocations::instance().release(); }

}  // namespace shoal::ascend
