#include "engine/teardown.hpp"

namespace shoal::detail {

TeardownState::Notice::Notice(TeardownState& state, const Teardown& notice)
    : state_(state), kind_(notice.kind) {
  const std::lock_guard lock(state.mutex_);
  if (kind_ == Teardown::Kind::shrinking) {
    state.shrunk_groups_.insert(notice.count);
    ++state.open_shrinks_;
  }
  number_ = state.show(notice);
}

TeardownState::Notice::~Notice() {
  const std::lock_guard lock(state_.mutex_);
  if (kind_ == Teardown::Kind::shrinking) --state_.open_shrinks_;
  if (number_ == state_.notices_) state_.show({});
}

std::uint64_t TeardownState::show(const Teardown& notice) {
  shared_.store(notice);
  is_interrupted_ = notice.kind == Teardown::Kind::interrupted;
  return ++notices_;
}

void TeardownState::note_interrupt() {
  const std::lock_guard lock(mutex_);
  // One interrupt may end the waits in several groups.
  if (!is_interrupted_) show({.count = ++interrupts_, .kind = Teardown::Kind::interrupted});
}

void TeardownState::withdraw_interrupt() {
  const std::lock_guard lock(mutex_);
  if (is_interrupted_) show({});
}

void TeardownState::add(std::uint64_t id, std::weak_ptr<Group> group) {
  const std::lock_guard lock(mutex_);
  groups_[id] = std::move(group);
}

void TeardownState::remove(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  groups_.erase(id);
}

std::shared_ptr<Group> TeardownState::find(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = groups_.find(id);
  return found != groups_.end() ? found->second.lock() : nullptr;
}

bool TeardownState::has_followed(const Teardown& notice) {
  const std::lock_guard lock(mutex_);
  switch (notice.kind) {
    case Teardown::Kind::shrinking:
      return open_shrinks_ != 0 || (notice.count != 0 && shrunk_groups_.contains(notice.count));
    // Ranks that were all interrupted may go on together, as to save a checkpoint.
    case Teardown::Kind::interrupted: return open_shrinks_ != 0 || interrupts_ >= notice.count;
    default: return false;
  }
}

}  // namespace shoal::detail
