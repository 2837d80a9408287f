#include "engine/progress/progress.hpp"

#include <algorithm>
#include <climits>

#include "engine/group.hpp"
#include "engine/progress/thread_state.hpp"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;

// Stalled groups are inspected this often, which bounds the time to notice any failure.
constexpr auto inspection_period = 25ms;
// How long the progress thread leaves a call to its caller, who will probably wait for it soon.
constexpr auto grace_period = 1ms;
// A waiter yields for this long before it sleeps, so that the 50 us of waking hardly count.
constexpr auto max_yielding = 5ms;
// Waits that follow each other this closely count as one, which the caller has cut into pieces.
constexpr auto max_gap_between_waits = 100ms;
// The progress thread yields only briefly, since it shares a core with its rank's computation.
constexpr auto max_background_yielding = 50us;

}  // namespace

void Progress::set_up(Oversubscription oversubscription, NetTransport* net) {
  net_ = net;
  oversubscription_ = oversubscription;
  first_budget_ = {oversubscription == Oversubscription::none     ? 1024
                   : oversubscription == Oversubscription::shared ? 0
                                                                  : 64,
                   oversubscription == Oversubscription::shared ? 16 : 0, INT_MAX};
}

void Progress::add(std::shared_ptr<Group> group) {
  const std::lock_guard lock(mutex_);
  group->index_in_progress = groups_.size();
  groups_.push_back(std::move(group));
  group_count_ = groups_.size();
}

void Progress::remove(const Group& group) {
  const std::lock_guard lock(mutex_);
  groups_.back()->index_in_progress = group.index_in_progress;
  groups_[group.index_in_progress].swap(groups_.back());
  groups_.pop_back();
  group_count_ = groups_.size();
}

// A removal may make a sweep skip a group, but also rings the doorbell, so another sweep follows.
std::shared_ptr<Group> Progress::group_at(std::size_t index) {
  if (index >= group_count_) return nullptr;
  const std::lock_guard lock(mutex_);
  return index < groups_.size() ? groups_[index] : nullptr;
}

bool Progress::sweep(ProgressBudget budget, Clock::time_point now) {
  bool busy = false;
  for (std::size_t index = 0; const auto group = group_at(index); ++index) {
    busy |= group->try_advance(budget, now);
  }
  return busy;
}

void Progress::inspect_if_due(Clock::time_point now) {
  Clock::time_point due = next_inspection_.load(std::memory_order_relaxed);
  if (now < due || !next_inspection_.compare_exchange_strong(due, now + inspection_period)) return;
  teardown_.count_inspection();
  // Backwards: a group that fails is replaced by the last one, which has then been inspected.
  for (std::size_t index = group_count_; index-- > 0;) {
    if (const auto group = group_at(index)) group->inspect(now);
  }
}

void Progress::poll() {
  const InLibrary in_library;
  const Clock::time_point now = Clock::now();
  sweep({0, 0, passes_per_sweep, false}, now);
  inspect_if_due(now);
}

// Advances all groups until `done` or the deadline, and calls `tick` after each sweep. While
// nothing moves it spins, then yields, then sleeps until a peer rings the doorbell.
template <class Done, class Tick>
bool Progress::drive(Done done, Tick tick, Clock::time_point deadline, bool in_background) {
  const Oversubscription oversubscription = oversubscription_;
  const Clock::duration yielding = oversubscription == Oversubscription::rationed ? 0us
                                   : in_background ? max_background_yielding
                                                   : max_yielding;
  Clock::time_point last_move = Clock::now();
  Clock::time_point awake_at = last_move;
  for (bool should_sleep = false; !done();) {
    const bool spins =
        oversubscription != Oversubscription::shared && group_count_ == 1 && !should_sleep;
    const std::uint32_t ticket = should_sleep ? doorbell_.arm() : 0;
    const bool busy = sweep({spins ? 128 : 0, 0, passes_per_sweep}, awake_at);
    if (done()) break;
    const Clock::time_point now = Clock::now();
    inspect_if_due(now);
    tick(now);
    if (now >= deadline) return done();
    if (busy) {
      last_move = now;
      should_sleep = false;
    } else if (should_sleep) {
      if (done()) break;
      if (net_ != nullptr) net_->before_sleep();
      doorbell_.sleep(ticket, std::min<Clock::duration>(inspection_period, deadline - now));
    } else {
      should_sleep = now - last_move >= yielding || !yield_policy_.yield();
    }
    awake_at = busy ? now : Clock::now();
  }
  return true;
}

struct Progress::Waiter {
  explicit Waiter(Progress& progress, Task* task = nullptr) : progress(progress), task(task) {
    ++progress.waiters_;
    if (task != nullptr) ++task->waiters_;
  }
  ~Waiter() {
    if (task != nullptr) --task->waiters_;
    if (--progress.waiters_ == 0 && progress.group_count_ != 0) progress.wake_progress_thread();
  }
  InLibrary in_library;
  Progress& progress;
  Task* task;
};

void Progress::wait_briefly(Group& group) {
  if (group_count_ != 1) return;
  const Waiter waiter(*this);
  group.try_advance({first_budget_.polls, 0, passes_per_sweep});
}

bool Progress::wait(Group& group, Task& task, Clock::time_point deadline, bool resumes) {
  if (task.done()) return true;
  // A caller that only polls computes no tiles, so it must not count as a waiter and keep the
  // progress thread away.
  if (deadline != Clock::time_point::max() && deadline <= Clock::now()) {
    poll();
    return task.done();
  }
  const Waiter waiter(*this, &task);
  std::optional<Clock::time_point> began;
  const auto tick = [&](Clock::time_point now) {
    if (!began)
      began = resumes && now - task.wait_ended_.load() < max_gap_between_waits
                  ? task.wait_began_.load()
                  : now;
    // Per thread, since perhaps only one of the waiting threads can handle a signal.
    thread_local Clock::time_point next_inspection;
    if (now < std::max(next_inspection, *began + inspection_period)) return;
    next_inspection = now + inspection_period;
    group.inspect_wait(now, task, now - *began);
    if (!task.done()) group.check_interrupt();
  };
  if (drive([&] { return task.done(); }, tick, deadline, false)) return true;
  task.wait_began_ = *began;
  task.wait_ended_ = Clock::now();
  return false;
}

// Waking a sleeper costs the caller a system call. So once woken, this thread spends the grace
// period on `grace_bell_`, which ordinary calls do not ring. `idle_bell_` is armed before that: a
// call made in the meantime cancels the idle sleep, and another grace period follows with no wake.
// A run of short asynchronous calls therefore pays at most one system call for each grace period.
void Progress::run_in_background(Clock::duration limit) {
  const std::uint32_t ticket = idle_bell_.arm();
  const std::uint32_t grace_ticket = grace_bell_.arm();
  if (!hurried_.exchange(false) && !stopping_) grace_bell_.sleep(grace_ticket, grace_period);
  if (is_unattended()) {
    hurried_ = !drive([&] { return !is_unattended(); }, [](Clock::time_point /*now*/) {},
                      Clock::now() + limit, true);
  }
  if (!is_unattended() && !stopping_) idle_bell_.sleep(ticket, limit);
}

void Progress::hurry_progress_thread() {
  if (waiters_ != 0) return;
  hurried_ = true;
  grace_bell_.fence_and_ring();
  idle_bell_.ring();
}

void Progress::stop_progress_thread() {
  stopping_ = true;
  grace_bell_.fence_and_ring();
  idle_bell_.ring();
  doorbell_.ring();
}

}  // namespace shoal::detail
