#include "engine/diagnose/teardown.hpp"

#include <chrono>

namespace shoal::detail {
namespace {

// Interrupts of two ranks that are this close are taken for one signal to the job.
constexpr std::uint64_t same_interrupt_ms = 5000;

}  // namespace

TeardownState::Notice::Notice(TeardownState& state, const Teardown& notice)
    : state_(state), kind_(notice.kind) {
  const std::lock_guard lock(state.mutex_);
  if (kind_ == Teardown::Kind::shrinking) {
    state.shrunk_groups_.insert(notice.count);
    ++state.open_shrinks_;
  }
  number_ = state.publish(notice);
}

TeardownState::Notice::~Notice() {
  const std::lock_guard lock(state_.mutex_);
  if (kind_ == Teardown::Kind::shrinking) --state_.open_shrinks_;
  if (number_ == state_.notices_) state_.publish({});
}

std::uint64_t TeardownState::publish(const Teardown& notice) {
  shared_.store(notice);
  is_interrupted_ = notice.kind == Teardown::Kind::interrupted;
  is_tearing_down_ = notice.is_teardown();
  return ++notices_;
}

void TeardownState::note_missing_members(Teardown notice, bool is_urgent) {
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (is_tearing_down_ || (!is_urgent && now < urgent_until_)) return;
  if (is_urgent) urgent_until_ = now + std::chrono::milliseconds(500);
  notice.count = notices_ + 1;
  publish(notice);
}

void TeardownState::note_failure_in(std::uint64_t family) {
  const std::lock_guard lock(mutex_);
  failed_family_ = family;
}

bool TeardownState::has_failed_in(std::uint64_t family) {
  const std::lock_guard lock(mutex_);
  return failed_family_ == family;
}

void TeardownState::note_interrupt() {
  const std::lock_guard lock(mutex_);
  // The wall clock, which ranks in other hosts can compare with theirs.
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  interrupted_at_ = std::chrono::duration_cast<std::chrono::milliseconds>(now).count();
  // One interrupt may end the waits in several groups.
  if (!is_interrupted_) publish({.count = interrupted_at_, .kind = Teardown::Kind::interrupted});
}

void TeardownState::withdraw_interrupt() {
  const std::lock_guard lock(mutex_);
  if (is_interrupted_) publish({});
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
    case Teardown::Kind::interrupted:
      return open_shrinks_ != 0 || interrupted_at_ + same_interrupt_ms >= notice.count;
    default: return false;
  }
}

}  // namespace shoal::detail
