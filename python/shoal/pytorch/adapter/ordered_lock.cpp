#include "ordered_lock.hpp"

#include <atomic>

#include "interrupts.hpp"

namespace shoal::pytorch::sequencer {

struct OrderedLock::Grant {
  Completion decided;
  // The grant races with the destructor of an owner that has given up, and each sets this. If the
  // grant is first, the destructor releases the group. Otherwise the group is never reserved.
  std::atomic<bool> is_claimed = false;
};

OrderedLock::OrderedLock(const char* name, GroupId group, Communicators comms,
                         std::chrono::milliseconds timeout, bool is_shutdown)
    : group_(group), comms_(std::move(comms)), grant_(std::make_shared<Grant>()) {
  const auto start = [grant = grant_](const std::exception_ptr& error, bool /*has_queued*/) {
    const bool reserves = !error && !grant->is_claimed.exchange(true);
    mark_done(grant->decided, error);
    return reserves;
  };
  submit({name, {group}, comms_, timeout, start, is_shutdown});
}

OrderedLock::~OrderedLock() {
  if (grant_->is_claimed.exchange(true)) release(group_);
}

bool OrderedLock::wait_until(Clock::time_point deadline) const {
  const Completion& decided = grant_->decided;
  if (!interruptible(comms_, [&] { return wait_interruptibly(decided, deadline); })) return false;
  decided.throw_if_failed();
  return true;
}

}  // namespace shoal::pytorch::sequencer
