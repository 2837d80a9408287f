// The guard under which a thread works on a group. Only the group's own sources include it.
#pragma once

#include "engine/group.hpp"

namespace shoal::detail {

// Enough to send a small call on its way. The rest is for whoever waits, or for the helper.
inline constexpr Allowance no_waiting{0, 0, 2, false};

// Holds the token. On release it tells everybody concerned what happened meanwhile.
class Group::Turn {
 public:
  struct Taken {};
  explicit Turn(Group& group) : group_(group) {
    group.token_.take();
    note_state();
  }
  Turn(Group& group, Taken /*already*/) : group_(group) { note_state(); }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  ~Turn() {
    Progress& progress = group_.context_->progress;
    group_.mailbox_.wake_peers();
    if (!was_listed_ && group_.busy()) group_.enlist(endings);
    while (!group_.finalizers_.empty() && group_.collectives_.empty() && !group_.has_requests()) {
      endings.end(group_.finalizers_.pop());
    }
    const bool listed = group_.listed_ = group_.busy();
    if (was_listed_ && !listed) progress.remove(group_);
    group_.token_.release();
    // A call that began and ended in this turn concerns no other thread.
    if (was_listed_ || was_held_up_ ? endings.any() || submitted : listed) progress.wake_drivers();
    if (listed && leaves_to_helper) progress.leave_to_helper();
    // Last, since a callback may destroy the group.
    endings.run_callbacks();
  }

  Endings endings;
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
