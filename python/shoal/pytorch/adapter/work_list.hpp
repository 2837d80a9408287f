// Lists a group's unfinished asynchronous operations, for its barriers and its shutdown.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "work_state.hpp"

namespace shoal::pytorch {

// Any thread may use it.
class WorkList {
 public:
  void add(const StatePointer& state) {
    const std::lock_guard lock(mutex_);
    // A weak pointer holds on to a state's memory, which the next call should find in the cache.
    if (!states_.empty() && states_.back().expired()) states_.pop_back();
    if (states_.size() == states_.capacity()) {
      std::erase_if(states_, [](const auto& each) { return each.expired(); });
      states_.reserve(2 * states_.size());
    }
    states_.push_back(state);
    may_have_any_ = true;
  }

  // False only if `unfinished` would find none. It takes no lock.
  bool may_have_any() const { return may_have_any_; }

  WorkStates unfinished() {
    WorkStates found;
    if (!may_have_any_) return found;
    const std::lock_guard lock(mutex_);
    std::erase_if(states_, [&](const auto& each) {
      auto state = each.lock();
      if (!state || state->is_finished()) return true;
      found.push_back(std::move(state));
      return false;
    });
    may_have_any_ = !states_.empty();
    return found;
  }

 private:
  std::atomic<bool> may_have_any_ = false;
  std::mutex mutex_;
  std::vector<std::weak_ptr<WorkState>> states_;
};

}  // namespace shoal::pytorch
