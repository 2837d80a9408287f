// Drives a rank's unfinished calls. A thread that waits for one call drives them all, so calls on
// different groups may be made in any order. The progress thread takes over when no thread waits.
#pragma once

#include <atomic>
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
  // Must come before any call.
  void set_up(Oversubscription oversubscription, NetTransport* net);

  // What a blocking call may spend on its own group, before it falls back on `wait`.
  ProgressBudget first_budget() const {
    // Other calls may need driving too.
    const bool alone = group_count_.load(std::memory_order_relaxed) == 0;
    return alone ? first_budget_ : ProgressBudget{0, 0, passes_per_sweep};
  }

  YieldPolicy& yield_policy() { return yield_policy_; }

  // Under the group's lock, when it gets its first unfinished call, and when its last one ends.
  void add(std::shared_ptr<Group> group);
  void remove(const Group& group);
  // Call it after releasing a group's lock under which a call ended or was left unfinished.
  void wake_drivers() { doorbell_.fence_and_ring(); }

  // Advances every group once, without waiting.
  void poll();
  // Spins on the group as a blocking call would, with no clock, unless other groups need driving.
  void wait_briefly(Group& group);
  // Whether the task, which is `group`'s, ended before the deadline. A wait that `resumes` counts
  // toward the timeout together with one that has just ended. Throws what the interrupt check does.
  bool wait(Group& group, Task& task, Clock::time_point deadline = Clock::time_point::max(),
            bool resumes = false);

  // The progress thread's work for up to about `limit`, most of it asleep.
  void run_in_background(Clock::duration limit);
  // There may be calls that no thread drives. The progress thread looks within a millisecond.
  void wake_progress_thread() { idle_bell_.fence_and_ring(); }
  // No thread is going to wait for those calls, so the progress thread should start at once.
  void hurry_progress_thread();
  void stop_progress_thread();
  bool is_stopping() const { return stopping_; }

 private:
  static constexpr int passes_per_sweep = 16;

  struct Waiter;

  template <class Done, class Tick>
  bool drive(Done done, Tick tick, Clock::time_point deadline, bool in_background);
  bool sweep(ProgressBudget budget, Clock::time_point now);
  void inspect_if_due(Clock::time_point now);
  std::shared_ptr<Group> group_at(std::size_t index);
  bool is_unattended() const { return group_count_ != 0 && waiters_ == 0 && !stopping_; }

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

  Doorbell idle_bell_;
  Doorbell grace_bell_;
  std::atomic<bool> hurried_{false};
  std::atomic<bool> stopping_{false};
};

}  // namespace shoal::detail
