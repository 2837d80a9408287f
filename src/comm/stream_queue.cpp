#include "comm/stream_queue.hpp"

#include <bit>

#include "base/interrupt.hpp"
#include "engine/progress/callbacks.hpp"

namespace shoal::detail {
namespace {

// How often a waiter looks at other queues again. They do not notify it when they start a call that
// it could drive, or when they are aborted.
constexpr std::chrono::milliseconds recheck_period{10};

}  // namespace

// Every entry point that may end an item opens one of these before it locks. The dependents that
// become ready are resumed when the thread's outermost scope closes: after this queue has moved on,
// and in a loop, since recursion over a long chain of streams could overflow the stack.
class StreamQueue::ResumeScope {
 public:
  ResumeScope() {
    if (outermost_ == nullptr) outermost_ = this;
  }
  ~ResumeScope() {
    if (outermost_ != this) return;
    while (!ready_.empty()) {
      const Dependent next = std::move(ready_.front());
      ready_.pop_front();
      next.queue->finish(next.number, next.error);
    }
    outermost_ = nullptr;
  }
  // It must not allocate, since a dependent that was lost to `bad_alloc` would wait for ever.
  static void add(std::list<Dependent>& dependents, const std::exception_ptr& error) {
    for (Dependent& each : dependents) each.error = error;
    outermost_->ready_.splice(outermost_->ready_.end(), dependents);
  }

 private:
  static inline thread_local ResumeScope* outermost_ = nullptr;
  InLibrary in_library_;
  std::list<Dependent> ready_;
};

void StreamQueue::add(StreamItem item) {
  const ResumeScope scope;
  Lock lock(mutex_);
  enqueue(std::move(item), lock);
}

void StreamQueue::add(const std::shared_ptr<CommImpl>& comm, std::span<const Call> calls) {
  const ResumeScope scope;
  Lock lock(mutex_);
  enqueue({.comm = comm, .task = make_task(*comm, calls)}, lock);
}

bool StreamQueue::resolve(StreamItem item) {
  const ResumeScope scope;
  Lock lock(mutex_);
  if (!std::exchange(is_pending_, false)) return false;
  run_from(std::move(item), lock);
  return true;
}

void StreamQueue::abort() {
  const ResumeScope scope;
  Lock lock(mutex_);
  if (ended_ == added_) return;
  const std::uint64_t number = ended_ + 1;
  if (!error_) {
    error_ = std::make_exception_ptr(
        Error(ErrorCode::aborted, "the stream was aborted before its work had ended."));
    failed_at_ = number;
  }
  const StreamItem blocker = current_;
  lock.unlock();
  if (blocker.awaited) finish(number, nullptr);
  if (blocker.task) blocker.comm->checked_group().abort(", by aborting its stream.");
}

std::shared_ptr<AsyncTask> StreamQueue::make_task(const CommImpl& comm,
                                                  std::span<const Call> calls) {
  if (last_task_.use_count() != 1) {
    return last_task_ = std::make_shared<AsyncTask>(calls, comm.rank, comm.size());
  }
  // Copy before the reset: unlike `use_count`, copying orders us after the task's last user.
  std::shared_ptr<AsyncTask> task = last_task_;
  task->reset(calls, comm.rank, comm.size());
  return task;
}

void StreamQueue::enqueue(StreamItem&& item, Lock& lock) {
  if (ended_ == last_added()) {
    added_.store(last_added() + 1, std::memory_order_relaxed);
    return run_from(std::move(item), lock);
  }
  const StreamItem& queued = items_.emplace_back(std::move(item));
  // The collective takes its place in its group's order now. Otherwise a later call could overtake
  // it on one rank and not on another.
  if (queued.task && queued.task->is_collective()) {
    queued.comm->group->hold(queued.task->requests().front());
  }
  added_.store(last_added() + 1, std::memory_order_relaxed);
}

StreamItem StreamQueue::take_next() {
  StreamItem item = std::move(items_.front());
  items_.pop_front();
  return item;
}

// Runs `item` and those after it, until one has to wait or none is left. It is called with the
// lock, and releases it whenever other code may run.
void StreamQueue::run_from(StreamItem item, Lock& lock) {
  for (;;) {
    const std::uint64_t number = ended_ + 1;
    const bool skip = error_ != nullptr;
    if (!skip && !item.function) current_ = item;
    if (!skip && item.task) self_ = shared_from_this();
    changed_.notify_all();
    lock.unlock();
    std::exception_ptr error;
    if (skip && item.task) item.comm->group->abort(": its stream skipped a call after an error.");
    const bool ended = skip || start(item, number, error);
    item = {};
    if (!ended || !record_end(number, error, lock)) return;
    item = take_next();
  }
}

// True, with its `error`, if the item has ended already. Otherwise `finish` is called when it does.
bool StreamQueue::start(const StreamItem& item, std::uint64_t number, std::exception_ptr& error) {
  try {
    if (item.function) {
      error = run_callback(item.function);
    } else if (item.task) {
      item.comm->group->start(item.task);
      // The captures are small enough for `std::function` to hold without allocating.
      const auto resume = [this, number](const std::exception_ptr& outcome) {
        const std::shared_ptr<StreamQueue> self = std::move(self_);
        finish(number, outcome);
      };
      if (!item.task->done() && item.task->add_callback(resume)) return false;
      // A thread that waits for the stream may already be asleep on this call.
      item.comm->context.progress.wake_drivers();
      error = item.task->error();
    } else if (item.awaited) {
      return !item.awaited->add_dependent(item.point, {shared_from_this(), number}, error);
    }
  } catch (...) {
    error = std::current_exception();
  }
  return true;
}

// False, with the point's `error`, if the point has been reached already.
bool StreamQueue::add_dependent(std::uint64_t point, Dependent dependent,
                                std::exception_ptr& error) {
  const std::lock_guard lock(mutex_);
  if (ended_ < point) {
    dependents_[point].push_back(std::move(dependent));
  } else if (failed_at_ <= point) {
    error = error_;
  }
  return ended_ < point;
}

// It is called without the lock. True, with the lock held, if the caller must start the next item.
bool StreamQueue::record_end(std::uint64_t number, const std::exception_ptr& error, Lock& lock) {
  lock.lock();
  // A wait that was ended by an abort or a cycle ends again when its point is reached.
  if (ended_ >= number) return false;
  StreamItem finished = std::exchange(current_, {});
  const std::shared_ptr<StreamQueue> self = std::move(self_);
  ended_ = number;
  if (error && !error_) {
    error_ = error;
    failed_at_ = number;
  }
  // If there is no more now, the next `add` finds the queue idle and starts its own item.
  const bool has_more = ended_ < last_added();
  if (auto ready = dependents_.extract(number)) ResumeScope::add(ready.mapped(), error_);
  changed_.notify_all();
  lock.unlock();
  finished = {};  // This may destroy a communicator or a queue, so it needs the lock released.
  if (has_more) lock.lock();
  return has_more;
}

// Ends an item that had to wait, and runs those after it.
void StreamQueue::finish(std::uint64_t number, const std::exception_ptr& error) {
  const ResumeScope scope;
  Lock lock(mutex_, std::defer_lock);
  if (record_end(number, error, lock)) run_from(take_next(), lock);
}

bool StreamQueue::wait(std::uint64_t point, Seconds limit) {
  const InLibrary in_library;
  Lock lock(mutex_);
  if (ended_ < point && limit.count() > 0) {
    check_may_block();
    if (current_.task) spin_briefly(lock);
  }
  if (ended_ < point && !drive_until(point, deadline_after(limit), lock)) return false;
  if (error_ && failed_at_ <= point) std::rethrow_exception(error_);
  return true;
}

// The fast path of a wait: it spins on the current call as a blocking call would, with no clock.
void StreamQueue::spin_briefly(Lock& lock) {
  std::shared_ptr<CommImpl> comm = current_.comm;
  lock.unlock();
  comm->context.progress.wait_briefly(comm->checked_group());
  comm = nullptr;
  lock.lock();
}

bool StreamQueue::drive_until(std::uint64_t point, Clock::time_point deadline, Lock& lock) {
  for (const Clock::time_point began = Clock::now();;) {
    const std::uint64_t ended = ended_;
    StreamItem blocker = current_;
    const bool had_blocker = blocker.task || blocker.awaited;
    lock.unlock();
    const bool drove = drive(std::move(blocker), deadline);
    if (!drove && deadline > began && Clock::now() - began > recheck_period) check_interrupt();
    lock.lock();
    if (ended_ >= point) return true;
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return false;
    // With no call to drive, another thread is running a function, or is about to start an item.
    const auto moved = [&] {
      return ended_ != ended || (!had_blocker && (current_.task || current_.awaited));
    };
    if (!drove) changed_.wait_until(lock, std::min(deadline, now + recheck_period), moved);
    if (ended_ >= point) return true;
  }
}

// Drives the unfinished call that blocks `item`, in its own queue or another. False if none does.
bool StreamQueue::drive(StreamItem item, Clock::time_point deadline) {
  if (item.awaited) {
    item = find_blocker(std::move(item));
    // Aborting a stream of the chain would not end the call, so return in time to notice that.
    if (item.task) deadline = std::min(deadline, Clock::now() + recheck_period);
  }
  if (!item.task || item.task->done()) return false;
  item.comm->context.progress.wait(item.comm->checked_group(), *item.task, deadline,
                                   /*resumes=*/true);
  return true;
}

// Follows a chain of waits from queue to queue, and returns the call at its end, or an empty item.
//
// Pending events can close the chain into a cycle. Brent's algorithm finds that with no memory: a
// checkpoint moves to the current queue after 1, 2, 4, ... steps, until the walk comes back to it.
// One wait of the cycle is then failed, and its error spreads to the others.
StreamItem StreamQueue::find_blocker(StreamItem item) {
  std::shared_ptr<StreamQueue> checkpoint;
  std::uint64_t checkpoint_number = 0;
  for (std::size_t steps = 1; const std::shared_ptr<StreamQueue> queue = item.awaited; ++steps) {
    Lock lock(queue->mutex_);
    const std::uint64_t number = queue->ended_ + 1;
    if (number > item.point) return {};
    item = queue->current_;
    lock.unlock();
    if (queue == checkpoint) {
      // If the queue has moved on meanwhile, this is no proof of a cycle.
      if (number != checkpoint_number) return {};
      const Error cycle(ErrorCode::timeout,
                        "the stream would wait for ever: its events form a ring, in which each is "
                        "recorded after a wait for the next.");
      queue->finish(number, std::make_exception_ptr(cycle));
      return {};
    }
    if (!std::has_single_bit(steps)) continue;
    checkpoint = queue;
    checkpoint_number = number;
  }
  return item;
}

}  // namespace shoal::detail
