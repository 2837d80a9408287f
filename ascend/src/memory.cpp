#include "memory.hpp"

#include <array>
#include <list>
#include <map>
#include <shared_mutex>

#include "device.hpp"
#include "settings.hpp"

namespace shoal::ascend {
namespace {

// An allocation, or a gap between two, which has no backend.
struct Block {
  bool holds(std::uintptr_t address) const { return begin <= address && address < end; }

  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  Backend* backend = nullptr;
  int device = Backend::host;
};

class Allocations {
 public:
  static Allocations& instance() {
    static Allocations& allocations = *new Allocations;
    return allocations;
  }

  void* allocate(Backend& backend, std::size_t bytes, int device) {
    if (bytes == 0) refuse(Fault::invalid, "the size is 0.");
    release();
    void* memory = nullptr;
    try {
      memory = backend.allocate(bytes, device);
    } catch (const Error& error) {
      refuse(Fault::memory, "{}", error.what());
    } catch (const std::bad_alloc&) {
      refuse(Fault::memory, "cannot allocate {} bytes.", bytes);
    }
    const Extent extent(memory, bytes);
    const std::lock_guard lock(mutex_);
    blocks_[extent.begin] = {extent.begin, extent.end, &backend, device};
    ++version_;
    return memory;
  }

  void free(void* memory, bool is_host) {
    if (memory == nullptr) refuse(Fault::null, "the pointer is null.");
    Freed freed{take(memory, is_host), {}};
    for (const auto& stream : AclStream::all()) {
      if (auto end = stream->end_of_use({memory, freed.block.end - freed.block.begin})) {
        freed.uses.push_back(std::move(end));
      }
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
    freed_.remove_if([](Freed& each) {
      std::erase_if(each.uses, [](const auto& end) { return has_ended(*end); });
      if (!each.uses.empty()) return false;
      each.block.backend->deallocate(reinterpret_cast<void*>(each.block.begin), each.block.device);
      return true;
    });
    has_freed_ = !freed_.empty();
  }

  // Each thread remembers a few, so that repeated calls share no lock.
  Block find(const void* pointer) {
    struct Recent {
      std::uint64_t version = 0;
      unsigned next = 0;
      std::array<Block, 8> blocks{};
    };
    static thread_local Recent recent;
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    if (const std::uint64_t version = version_; recent.version != version) recent = {version};
    for (const Block& block : recent.blocks) {
      if (block.holds(address)) return block;
    }
    return recent.blocks[recent.next++ % recent.blocks.size()] = search(address);
  }

 private:
  struct Freed {
    Block block;
    std::vector<std::shared_ptr<const Mark>> uses;
  };

  Block search(std::uintptr_t address) {
    const std::shared_lock lock(mutex_);
    const auto after = blocks_.upper_bound(address);
    const Block before = after == blocks_.begin() ? Block() : std::prev(after)->second;
    if (before.holds(address)) return before;
    return {before.end, after == blocks_.end() ? UINTPTR_MAX : after->first};
  }

  Block take(void* memory, bool is_host) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(reinterpret_cast<std::uintptr_t>(memory));
    if (found == blocks_.end() || (found->second.device == Backend::host) != is_host) {
      refuse(Fault::unfit, "{} did not come from {}, or was already freed.", memory,
             is_host ? "aclrtMallocHost" : "aclrtMalloc");
    }
    ++version_;
    return blocks_.extract(found).mapped();
  }

  std::atomic<std::uint64_t> version_{1};
  std::shared_mutex mutex_;
  std::map<std::uintptr_t, Block> blocks_;
  std::mutex freed_mutex_;
  std::list<Freed> freed_;
  std::atomic<bool> has_freed_{false};
};

Extent checked_destination(void* to, std::size_t room, std::size_t bytes,
                           const Chip* chip = nullptr) {
  if (to != nullptr && bytes > room) {
    refuse(Fault::unfit, "{} bytes do not fit a destination of {}.", bytes, room);
  }
  return checked_buffer("the destination", to, bytes, chip);
}

Extent checked_copy(void* to, std::size_t room, const void* from, std::size_t bytes,
                    aclrtMemcpyKind kind) {
  check_enum(kind, ACL_MEMCPY_DEFAULT, "aclrtMemcpyKind");
  const Chip* chip = kind == ACL_MEMCPY_DEFAULT ? nullptr : Chip::from_environment();
  const bool to_device = kind == ACL_MEMCPY_HOST_TO_DEVICE || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
  const bool from_device = kind >= ACL_MEMCPY_DEVICE_TO_HOST;
  Extent both = checked_buffer("the source", from, bytes, from_device ? chip : nullptr);
  both |= checked_destination(to, room, bytes, to_device ? chip : nullptr);
  const auto check_is_host = [&](std::string_view name, const void* data) {
    if (Allocations::instance().find(data).device == Backend::host) return;
    refuse(Fault::unfit,
           "the {} is device memory, but the kind of copy says host. {}, which SHOAL_SOC names, "
           "tells them apart.",
           name, chip->name);
  };
  if (chip != nullptr && bytes != 0 && !to_device) check_is_host("destination", to);
  if (chip != nullptr && bytes != 0 && !from_device) check_is_host("source", from);
  return both;
}

// The one that can reach both.
Backend& backend_for(const void* first, const void* second = nullptr) {
  for (const void* each : {first, second}) {
    const Block block = Allocations::instance().find(each);
    if (block.device != Backend::host) return *block.backend;
  }
  return cpu_backend();
}

}  // namespace

Extent checked_buffer(std::string_view name, const void* data, std::size_t bytes, const Chip* chip,
                      int device) {
  if (bytes == 0) return {};
  if (data == nullptr) refuse(Fault::null, "{} is null.", name);
  const Block block = Allocations::instance().find(data);
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::size_t room = (block.backend != nullptr ? block.end : UINTPTR_MAX) - address;
  if (bytes > room) {
    refuse(Fault::unfit, "{} needs {} bytes, but its allocation has only {} from there.", name,
           bytes, room);
  }
  if (chip != nullptr && block.device == Backend::host) {
    refuse(
        Fault::unfit,
        "{} is a host pointer, or was freed. {}, which SHOAL_SOC names, needs device memory from "
        "aclrtMalloc.",
        name, chip->name);
  }
  if (chip != nullptr && device != Backend::host && block.device != device) {
    refuse(Fault::unfit, "{} is on device {}. {}, which SHOAL_SOC names, needs it on device {}.",
           name, block.device, chip->name, device);
  }
  return {data, bytes};
}

void release_freed_memory() { Allocations::instance().release(); }

}  // namespace shoal::ascend

using namespace shoal::ascend;

aclError aclrtMalloc(void** pointer, size_t size, aclrtMemMallocPolicy policy) {
  return acl_call(__func__, [&] {
    require(pointer, "pointer");
    check_enum(policy, ACL_MEM_MALLOC_NORMAL_ONLY_P2P, "aclrtMemMallocPolicy");
    const std::shared_ptr<Device> device = Context::current()->device;
    *pointer = Allocations::instance().allocate(device->backend, size, device->id);
  });
}

aclError aclrtMallocHost(void** pointer, size_t size) {
  return acl_call(__func__, [&] {
    require(pointer, "pointer");
    *pointer = Allocations::instance().allocate(chosen_backend(), size, Backend::host);
  });
}

aclError aclrtFree(void* pointer) {
  return acl_call(__func__, [&] { Allocations::instance().free(pointer, false); });
}

aclError aclrtFreeHost(void* pointer) {
  return acl_call(__func__, [&] { Allocations::instance().free(pointer, true); });
}

aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count,
                     aclrtMemcpyKind kind) {
  return acl_call(__func__, [&] {
    checked_copy(dst, destMax, src, count, kind);
    if (count != 0) backend_for(dst, src).copy(dst, src, count);
  });
}

aclError aclrtMemset(void* pointer, size_t maxCount, int32_t value, size_t count) {
  return acl_call(__func__, [&] {
    checked_destination(pointer, maxCount, count);
    if (count != 0) backend_for(pointer).fill(pointer, value, count);
  });
}

aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count,
                          aclrtMemcpyKind kind, aclrtStream stream) {
  return acl_call(__func__, [&] {
    const Extent buffers = checked_copy(dst, destMax, src, count, kind);
    AclStream::get(stream)->add(buffers, [&](Queue& queue) {
      if (count != 0) queue.copy(dst, src, count);
    });
  });
}

aclError aclrtMemsetAsync(void* pointer, size_t maxCount, int32_t value, size_t count,
                          aclrtStream stream) {
  return acl_call(__func__, [&] {
    const Extent buffer = checked_destination(pointer, maxCount, count);
    AclStream::get(stream)->add(buffer, [&](Queue& queue) {
      if (count != 0) queue.fill(pointer, value, count);
    });
  });
}

aclError aclrtGetMemInfo(aclrtMemAttr attr, size_t* free, size_t* total) {
  return acl_call(__func__, [&] {
    require(free, "free");
    require(total, "total");
    check_enum(attr, ACL_HBM_MEM_NORMAL, "aclrtMemAttr");
    const std::shared_ptr<Device> device = Context::current()->device;
    const Backend::Capacity capacity = device->backend.capacity(device->id);
    *free = capacity.free;
    *total = capacity.total;
  });
}
