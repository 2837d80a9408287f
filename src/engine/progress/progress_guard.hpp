// The guard under which a thread works on a group. Only the group's own sources include it.
#pragma once

#include "engine/group.hpp"

namespace shoal::detail {

// Enough to send a small call on its way. The rest is for a waiter, or for the progress thread.
inline constexpr ProgressBudget no_waiting{0, 0, 2, false};

// Holds the group's lock. On release it wakes the peers and threads concerned, and runs callbacks.
class Group::ProgressGuard {
 public:
  // With `is_locked`, it takes over a lock that the caller holds.
  explicit ProgressGuard(Group& group, bool is_locked = false) : group_(group) {
    if (!is_locked) group.lock_.take();
    was_listed_ = group.in_progress_list_;
    was_held_up_ = group.collectives_.size() > 1 || !group.finalizers_.empty();
  }

  ~ProgressGuard() {
    Progress& progress = group_.context_->progress;
    group_.transport_.wake_peers();
    if (!was_listed_ && group_.busy()) group_.add_to_progress(completions);
    while (!group_.finalizers_.empty() && group_.collectives_.empty() && !group_.has_requests()) {
      completions.end(group_.finalizers_.pop());
    }
    const bool listed = group_.in_progress_list_ = group_.busy();
    if (was_listed_ && !listed) progress.remove(group_);
    group_.lock_.release();
    // A call that began and ended under this guard concerns no other thread.
    if (was_listed_ || was_held_up_ ? completions.any() || submitted : listed)
      progress.wake_drivers();
    if (listed && caller_returns) progress.wake_progress_thread();
    // Last, since a callback may destroy the group.
    completions.run_callbacks();
  }

  CompletionList completions;
  bool submitted = false;
  bool caller_returns = false;  // This thread is not going to wait for what is unfinished.

 private:
  const InLibrary in_library_;
  Group& group_;
  bool was_listed_ = false;
  bool was_held_up_ = false;  // A thread may be waiting behind a request that is held.
};

}  // namespace shoal::detail
