// Opaque handles for the objects of a C API.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace shoal {
inline namespace support {

// Shared by all tables. It starts above every address, so no pointer is mistaken for a handle.
inline std::atomic<std::uintptr_t> last_handle{std::uintptr_t{0x5A} << 56};

// The process's live objects of type `T`. A handle is a number that is never used again, so a stale
// one, or one of another type, is never found. Any thread may use it, also during exit.
template <class T>
class HandleTable {
 public:
  static void* add(std::shared_ptr<T> object) {
    void* const handle = reinterpret_cast<void*>(++last_handle);
    Shard& shard = shard_of(handle);
    const std::lock_guard lock(shard.mutex);
    shard.objects.emplace(handle, std::move(object));
    return handle;
  }

  // Returns null if there is none.
  static std::shared_ptr<T> find(const void* handle) {
    Shard& shard = shard_of(handle);
    const std::lock_guard lock(shard.mutex);
    const auto found = shard.objects.find(handle);
    return found == shard.objects.end() ? nullptr : found->second;
  }

  // Returns the object, or null if there is none.
  static std::shared_ptr<T> remove(const void* handle) {
    Shard& shard = shard_of(handle);
    const std::lock_guard lock(shard.mutex);
    const auto node = shard.objects.extract(handle);
    return node ? std::move(node.mapped()) : nullptr;
  }

  static std::vector<std::shared_ptr<T>> all() {
    std::vector<std::shared_ptr<T>> objects;
    for (Shard& shard : shards()) {
      const std::lock_guard lock(shard.mutex);
      for (const auto& [handle, object] : shard.objects) objects.push_back(object);
    }
    return objects;
  }

 private:
  // Sharded, so that ranks that are threads seldom share a lock or its cache line.
  struct alignas(128) Shard {
    std::mutex mutex;
    std::unordered_map<const void*, std::shared_ptr<T>> objects;
  };
  using Shards = std::array<Shard, 31>;

  static Shards& shards() {
    static Shards& all = *new Shards;
    return all;
  }
  static Shard& shard_of(const void* handle) {
    return shards()[reinterpret_cast<std::uintptr_t>(handle) % shards().size()];
  }
};

}  // namespace support
}  // namespace shoal
