// How a thread waits while it holds a group's lock: it spins, then yields, then gives up the lock.
#pragma once

#include "base/processor.hpp"
#include "engine/progress/progress_lock.hpp"
#include "engine/progress/yield_policy.hpp"
#include "transport/group_transport.hpp"

namespace shoal::detail {

// How long a thread may keep the lock. It is counted and not timed, so that no clock is read.
struct ProgressBudget {
  int polls;             // For each wait.
  int yields;            // After the polls.
  int passes;            // In total.
  bool computes = true;  // Whether it may compute a fused product's tiles, which take milliseconds.
};

class Backoff {
 public:
  Backoff(ProgressBudget budget, GroupTransport& transport, const ProgressLock& lock,
          YieldPolicy& yield_policy)
      : budget_(budget), transport_(transport), lock_(lock), yield_policy_(yield_policy) {}

  // Pauses before the next poll of `peer`. False if it is time to give up the lock.
  bool wait(int peer) {
    if (++waits_ <= budget_.polls) {
      // Not at once: the fence would delay our first poll until our own stores had landed.
      if (waits_ == polls_before_waking) transport_.wake_peers();
      relax_cpu();
      return true;
    }
    if (waits_ > budget_.polls + budget_.yields || lock_.is_contended()) return false;
    return yield(peer);
  }
  // Only a yield uses the peer that `wait` is given.
  bool may_yield() const { return budget_.yields != 0; }
  Backoff for_one_pass() const { return {{0, 0, 1}, transport_, lock_, yield_policy_}; }
  // A tile counts as many passes, so that whoever drives several groups soon moves on.
  bool allows_a_tile() {
    if (budget_.computes) budget_.passes -= 64;
    return budget_.computes;
  }
  void note_progress() { waits_ = 0; }
  void stop_waiting() { budget_.polls = budget_.yields = 0; }
  bool allows_another_pass() { return --budget_.passes > 0 && !lock_.is_contended(); }

 private:
  static constexpr int polls_before_waking = 32;

  // Where ranks share a core, a whole wait for a late peer can pass in one yield.
  [[gnu::noinline]] bool yield(int peer) {
    transport_.wake_peers();
    const std::optional<Clock::duration> away = yield_policy_.yield();
    transport_.wait_timer().note_yield(transport_.control_block(), peer,
                                       away.value_or(Clock::duration()),
                                       waits_ == budget_.polls + 1);
    return away.has_value();
  }

  ProgressBudget budget_;
  int waits_ = 0;
  GroupTransport& transport_;
  const ProgressLock& lock_;
  YieldPolicy& yield_policy_;
};

}  // namespace shoal::detail
