// Shares one object of a type for each key in this process, for as long as somebody holds it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

namespace shoal::detail::gpu {

// Any thread may call it.
template <class T, class Key>
std::shared_ptr<T> find_or_make(Key key, const std::function<std::shared_ptr<T>()>& make) {
  static std::mutex mutex;
  // Never destroyed, since communicators may outlive static objects.
  static auto& objects = *new std::map<Key, std::weak_ptr<T>>;
  const std::lock_guard lock(mutex);
  std::erase_if(objects, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<T> object = objects[key].lock();
  if (!object) objects[key] = object = make();
  return object;
}

}  // namespace shoal::detail::gpu
