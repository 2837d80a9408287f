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
    was_listed_ = group.listed_;
  }
  Turn(Group& group, Taken /*already*/) : group_(group), was_listed_(group.listed_) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  ~Turn() {
    Progress& progress = group_.context_->progress;
    group_.mailbox_.wake_peers();
    if (!was_listed_ && group_.busy()) group_.enlist(endings);
    while (!group_.finalizers_.empty() && !group_.has_calls())
      endings.end(group_.finalizers_.pop());
    const bool listed = group_.listed_ = group_.busy();
    if (was_listed_ && !listed) progress.remove(group_);
    group_.token_.release();
    // A call that began and ended in this turn concerns no other thread.
    if (was_listed_ ? endings.any() || submitted : listed) progress.wake_drivers();
    // Last, since a callback may destroy the group.
    endings.run_callbacks();
  }

  Endings endings;
  bool submitted = false;

 private:
  const InLibrary in_library_;
  Group& group_;
  bool was_listed_;
};

}  // namespace shoal::detail
