// A map that shares one object for each key, for as long as somebody holds it.
#pragma once

#include <map>
#include <memory>
#include <mutex>

namespace shoal::detail::gpu {

// Any thread may use it.
template <class Key, class T>
class WeakCache {
 public:
  template <class Make>
  std::shared_ptr<T> get(const Key& key, Make make) {
    const std::lock_guard lock(mutex_);
    std::erase_if(objects_, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<T> object = objects_[key].lock();
    if (!object) objects_[key] = object = make();
    return object;
  }

 private:
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<T>> objects_;
};

}  // namespace shoal::detail::gpu
