#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "errors.hpp"

namespace shoal::ascend {

// Of all kinds. It starts above every address, so no pointer is taken for a handle.
inline std::atomic<std::uintptr_t> last_handle{std::uintptr_t{0x5A} << 56};

// The objects of one kind, which `T::kind` names. A handle is a number that is never used again,
// so a stale or foreign one is always noticed. Any thread may use it.
template <class T>
class Handles {
 public:
  static void* add(std::shared_ptr<T> object) {
    void* const handle = reinterpret_cast<void*>(++last_handle);
    Shard& shard = shard_of(handle);
    const std::lock_guard lock(shard.mutex);
    shard.objects.emplace(handle, std::move(object));
    return handle;
  }

  // Null if there is none.
  static std::shared_ptr<T> find(const void* handle) {
    Shard& shard = shard_of(handle);
    const std::lock_guard lock(shard.mutex);
    const auto found = shard.objects.find(handle);
    return found == shard.objects.end() ? nullptr : found->second;
  }

  static std::shared_ptr<T> get(const void* handle) {
    if (auto object = find(handle)) return object;
    refuse_handle(handle);
  }

  static std::shared_ptr<T> remove(const void* handle) {
    Shard& shard = shard_of(handle);
    const std::lock_guard lock(shard.mutex);
    if (const auto node = shard.objects.extract(handle)) return std::move(node.mapped());
    refuse_handle(handle);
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
  // Ranks that are threads then seldom share a lock, or its cache line.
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
  [[noreturn]] static void refuse_handle(const void* handle) {
    if (handle == nullptr) refuse(Fault::null, "the {} is null.", T::kind);
    refuse(Fault::unfit, "{} is not a valid {}: it was destroyed, or never was one.", handle,
           T::kind);
  }
};

}  // namespace shoal::ascend
