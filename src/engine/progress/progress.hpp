// Who drives a rank's unfinished calls. Whoever waits for one drives them all, so calls on
// different groups may be issued in any order. The helper takes over when nobody waits.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "base/cores.hpp"
#include "base/doorbell.hpp"
#include "engine/diagnose/teardown.hpp"
#include "engine/progress/backoff.hpp"
#include "engine/progress/task.hpp"
#include "support/clock.hpp"

namespace shoal::detail {

class Group;

// Any thread may use it.
class Progress {
 public:
  // Peers ring the doorbell.
  Progress(Doorbell& doorbell, TeardownState& teardown) : doorbell_(doorbell), teardown_(teardown) {
    // So that a call does not allocate just because it is the first to stall.
    groups_.reserve(64);
  }
  // Before any call.
  void set_up(Oversubscription oversubscription, NetTransport* net);

  // For a blocking call, before it falls back on `wait`.
  ProgressBudget first_budget() const {
    // Other calls may need driving too.
    const bool alone = group_count_.load(std::memory_order_relaxed) == 0;
    return alone ? first_budget_ : ProgressBudget{0, 0, passes_in_a_turn};
  }

  YieldPolicy& yield_policy() { return yield_policy_; }

  // Under the group's token: it has unfinished calls, or no longer has.
  void add(std::shared_ptr<Group> group);
  void remove(const Group& group);
  // After releasing a token under which a call was left unfinished, or one ended.
  void wake_drivers() { doorbell_.fence_and_ring(); }

  // Never waits.
  void poll();
  // Spins for the group as a blocking call would, with no clock, unless others need driving too.
  void wait_briefly(Group& group);
  // Whether the task, which is `group`'s, ended before the deadline. A wait that `resumes` counts
  // toward the timeout together with one that has just ended. Throws what the interrupt check does.
  bool wait(Group& group, Task& task, Clock::time_point deadline = Clock::time_point::max(),
            bool resumes = false);

  // The helper's work for up to about `limit`, most of it asleep.
  void help(Clock::duration limit);
  // Tells the helper that there may be calls which nobody drives. It looks within a millisecond.
  void leave_to_helper() { helper_bell_.fence_and_ring(); }
  // Tells it that nobody is going to wait for them, so that it need not hold back.
  void hurry_progress_thread();
  void stop_helper();
  bool helper_must_stop() const { return stopping_; }

 private:
  static constexpr int passes_in_a_turn = 16;

  struct Waiter;

  template <class Done, class Tick>
  bool drive(Done done, Tick tick, Clock::time_point deadline, bool is_helper);
  bool sweep(ProgressBudget budget);
  void inspect_if_due(Clock::time_point now);
  std::shared_ptr<Group> group_at(std::size_t index);
  bool needs_helper() const { return group_count_ != 0 && waiters_ == 0 && !stopping_; }

  Doorbell& doorbell_;
  TeardownState& teardown_;
  std::atomic<Oversubscription> oversubscription_{Oversubscription::rationed};
  NetTransport* net_ = nullptr;
  ProgressBudget first_budget_{};
  YieldPolicy yield_policy_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Group>> groups_;
  std::atomic<std::size_t> group_count_{0};
  std::atomic<int> waiters_{0};
  std::atomic<Clock::time_point> next_inspection_{};

  Doorbell helper_bell_;
  Doorbell nap_bell_;
  std::atomic<bool> hurried_{false};
  std::atomic<bool> stopping_{false};
};

}  // namespace shoal::detail
