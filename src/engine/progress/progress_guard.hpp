// The guard under which a thread works on a group. Only the group's own sources include it.
#pragma once

#include "engine/group.hpp"

namespace shoal::detail {

// Enough to send a small call on its way. The rest is for whoever waits, or for the helper.
inline constexpr ProgressBudget no_waiting{0, 0, 2, false};

// Holds the token. On release it tells everybody concerned what happened meanwhile.
class Group::ProgressGuard {
 public:
  struct Taken {};
  explicit ProgressGuard(Group& group) : group_(group) {
    group.lock_.take();
    note_state();
  }
  ProgressGuard(Group& group, Taken /*already*/) : group_(group) { note_state(); }
  ProgressGuard(const ProgressGuard&) = delete;
  ProgressGuard& operator=(const ProgressGuard&) = delete;

  ~ProgressGuard() {
    Progress& progress = group_.context_->progress;
    group_.transport_.wake_peers();
    if (!was_listed_ && group_.busy()) group_.enlist(completions);
    while (!group_.finalizers_.empty() && group_.collectives_.empty() && !group_.has_requests()) {
      completions.end(group_.finalizers_.pop());
    }
    const bool listed = group_.listed_ = group_.busy();
    if (was_listed_ && !listed) progress.remove(group_);
    group_.lock_.release();
    // A call that began and ended in this turn concerns no other thread.
    if (was_listed_ || was_held_up_ ? completions.any() || submitted : listed)
      progress.wake_drivers();
    if (listed && leaves_to_helper) progress.leave_to_helper();
    // Last, since a callback may destroy the group.
    completions.run_callbacks();
  }

  CompletionList completions;
  bool submitted = false;
  bool leaves_to_helper = false;  // This thread is not going to wait for what is unfinished.

 private:
  void note_state() {
    was_listed_ = group_.listed_;
    was_held_up_ = group_.collectives_.size() > 1 || !group_.finalizers_.empty();
  }

  const InLibrary in_library_;
  Group& group_;
  bool was_listed_ = false;
  bool was_held_up_ = false;  // A thread may be waiting behind a request that is held.
};

}  // namespace shoal::detail
