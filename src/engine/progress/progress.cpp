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
// How long the helper leaves a call to its caller, who will probably wait for it soon.
constexpr auto nap = 1ms;
// A sleeper takes some 50 us to wake, which this makes small beside any wait that pays it.
constexpr auto longest_yielding = 5ms;
// Waits that follow each other so closely are one, which its caller has cut into slices.
constexpr auto longest_gap = 100ms;
// The helper shares a core with its rank's computation.
constexpr auto helper_yielding = 50us;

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
  group->place_in_progress = groups_.size();
  groups_.push_back(std::move(group));
  group_count_ = groups_.size();
}

void Progress::remove(const Group& group) {
  const std::lock_guard lock(mutex_);
  groups_.back()->place_in_progress = group.place_in_progress;
  groups_[group.place_in_progress].swap(groups_.back());
  groups_.pop_back();
  group_count_ = groups_.size();
}

// A removal may make a sweep skip a group. It also rings the doorbell, so nobody sleeps on that.
std::shared_ptr<Group> Progress::group_at(std::size_t index) {
  if (index >= group_count_) return nullptr;
  const std::lock_guard lock(mutex_);
  return index < groups_.size() ? groups_[index] : nullptr;
}

bool Progress::sweep(ProgressBudget budget) {
  bool busy = false;
  for (std::size_t index = 0; const auto group = group_at(index); ++index) {
    busy |= group->try_advance(budget);
  }
  return busy;
}

void Progress::inspect_if_due(Clock::time_point now) {
  Clock::time_point due = next_inspection_.load(std::memory_order_relaxed);
  if (now < due || !next_inspection_.compare_exchange_strong(due, now + inspection_period)) return;
  teardown_.count_inspection();
  // Backwards: a group that fails hands its place to the last, which has then been inspected.
  for (std::size_t index = group_count_; index-- > 0;) {
    if (const auto group = group_at(index)) group->inspect(now);
  }
}

void Progress::poll() {
  const InLibrary in_library;
  sweep({0, 0, passes_in_a_turn, false});
  inspect_if_due(Clock::now());
}

template <class Done, class Tick>
bool Progress::drive(Done done, Tick tick, Clock::time_point deadline, bool is_helper) {
  const Oversubscription oversubscription = oversubscription_;
  const Clock::duration yielding = oversubscription == Oversubscription::rationed ? 0us
                                   : is_helper                                    ? helper_yielding
                                               : longest_yielding;
  Clock::time_point last_move = Clock::now();
  for (bool sleepy = false; !done();) {
    const bool spins = oversubscription != Oversubscription::shared && group_count_ == 1 && !sleepy;
    const std::uint32_t ticket = sleepy ? doorbell_.arm() : 0;
    const bool busy = sweep({spins ? 128 : 0, 0, passes_in_a_turn});
    if (done()) break;
    const Clock::time_point now = Clock::now();
    inspect_if_due(now);
    tick(now);
    if (now >= deadline) return done();
    if (busy) {
      last_move = now;
      sleepy = false;
    } else if (sleepy) {
      if (done()) break;
      if (net_ != nullptr) net_->before_sleep();
      doorbell_.sleep(ticket, std::min<Clock::duration>(inspection_period, deadline - now));
    } else {
      sleepy = now - last_move >= yielding || !yield_policy_.yield();
    }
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
    if (--progress.waiters_ == 0 && progress.group_count_ != 0) progress.leave_to_helper();
  }
  InLibrary in_library;
  Progress& progress;
  Task* task;
};

void Progress::wait_briefly(Group& group) {
  if (group_count_ != 1) return;
  const Waiter waiter(*this);
  group.try_advance({first_budget_.polls, 0, passes_in_a_turn});
}

bool Progress::wait(Group& group, Task& task, Clock::time_point deadline, bool resumes) {
  if (task.done()) return true;
  // Whoever only asks computes no tile, and so must not keep the helper away.
  if (deadline != Clock::time_point::max() && deadline <= Clock::now()) {
    poll();
    return task.done();
  }
  const Waiter waiter(*this, &task);
  std::optional<Clock::time_point> began;
  const auto tick = [&](Clock::time_point now) {
    if (!began)
      began =
          resumes && now - task.wait_ended_.load() < longest_gap ? task.wait_began_.load() : now;
    // For each thread, since only one of those that wait may be able to handle a signal.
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

// Whoever rings a sleeper pays for a system call. So once woken, the helper naps where nobody
// rings, and a run of short asynchronous calls pays at most once for each nap. A call during the
// nap voids the ticket, so the next nap follows with no sleep, and no wake, between the two.
void Progress::help(Clock::duration limit) {
  const std::uint32_t ticket = helper_bell_.arm();
  const std::uint32_t nap_ticket = nap_bell_.arm();
  if (!hurried_.exchange(false) && !stopping_) nap_bell_.sleep(nap_ticket, nap);
  if (needs_helper()) {
    hurried_ = !drive([&] { return !needs_helper(); }, [](Clock::time_point /*now*/) {},
                      Clock::now() + limit, true);
  }
  if (!needs_helper() && !stopping_) helper_bell_.sleep(ticket, limit);
}

void Progress::hurry_progress_thread() {
  if (waiters_ != 0) return;
  hurried_ = true;
  nap_bell_.fence_and_ring();
  helper_bell_.ring();
}

void Progress::stop_helper() {
  stopping_ = true;
  nap_bell_.fence_and_ring();
  helper_bell_.ring();
  doorbell_.ring();
}

}  // namespace shoal::detail
