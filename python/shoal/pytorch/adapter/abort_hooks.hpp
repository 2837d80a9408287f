// The functions that a program asks to have called when a group fails.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "accelerator.hpp"
#include "completion_pool.hpp"
#include "shoal/error.hpp"

namespace shoal::pytorch {

// Any thread may use it. Running, copying or releasing a hook may take the GIL, so none of that
// happens under the lock.
class AbortHooks {
 public:
  using Hook = std::function<void()>;

  void add(std::int64_t id, Hook hook) {
    auto added = std::make_shared<const Hook>(std::move(hook));
    const std::lock_guard lock(mutex_);
    hooks_[id].swap(added);
  }
  void remove(std::int64_t id) {
    std::unique_lock lock(mutex_);
    const auto removed = hooks_.extract(id);
    lock.unlock();
  }
  void clear() {
    std::unique_lock lock(mutex_);
    const auto removed = std::exchange(hooks_, {});
    lock.unlock();
  }

  // Runs the hooks and disarms them, so that they run once for each failure. It does nothing if the
  // group still works, as it does after a bad argument or a cancelled receive.
  void run_if_failed(const Communicators& comms) {
    try {
      if (!comms.error()) return;
    } catch (const Error&) {
      return;  // This is a forked child, and the group is its parent's.
    }
    if (!is_armed_.exchange(false) || completion_pool::is_closed()) return;
    std::unique_lock lock(mutex_);
    const auto hooks = hooks_;
    lock.unlock();
    for (const auto& [id, hook] : hooks) {
      try {
        (*hook)();
      } catch (const std::exception& error) {
        // The caller must still get the group's own error.
        std::fprintf(stderr, "shoal warn: an abort hook failed: %s\n", error.what());
      }
    }
  }
  void set_armed(bool is_armed) { is_armed_ = is_armed; }

 private:
  std::atomic<bool> is_armed_ = true;
  std::mutex mutex_;
  std::map<std::int64_t, std::shared_ptr<const Hook>> hooks_;
};

}  // namespace shoal::pytorch
