#include "shoal/stream.hpp"

#include <atomic>
#include <bit>
#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>

#include "base/fail.hpp"
#include "base/interrupt.hpp"
#include "comm/comm_impl.hpp"
#include "engine/progress/callbacks.hpp"

namespace shoal {
namespace detail {

// Items are numbered from 1. The queue has no thread: whoever adds to an idle queue, or ends its
// current item, starts the next. A call on an idle queue allocates nothing.
class StreamQueue : public std::enable_shared_from_this<StreamQueue> {
 public:
  // One of a call, a function, and a point in a queue to wait for.
  struct Item {
    std::shared_ptr<CommImpl> comm{};
    std::shared_ptr<AsyncTask> task{};
    std::function<void()> function{};
    std::shared_ptr<StreamQueue> other{};
    std::uint64_t point = 0;
  };

  // A pending event is the first item of a queue of its own, which `supply` gives later.
  explicit StreamQueue(bool is_pending = false) : added_(is_pending), is_pending_(is_pending) {}

  void add(Item item) {
    const Followers followers;
    Lock lock(mutex_);
    add(std::move(item), lock);
  }
  void add(const std::shared_ptr<CommImpl>& comm, std::span<const Call> calls) {
    const Followers followers;
    Lock lock(mutex_);
    add({.comm = comm, .task = make_task(*comm, calls)}, lock);
  }
  // False if the queue is not pending.
  bool supply(Item item) {
    const Followers followers;
    Lock lock(mutex_);
    if (!std::exchange(is_pending_, false)) return false;
    work(std::move(item), lock);
    return true;
  }

  std::uint64_t end() const { return added_.load(std::memory_order_relaxed); }

  // Drives what holds the queue up, rather than leave that to a helper. Throws the point's error.
  bool wait(std::uint64_t point, Seconds limit) {
    const InLibrary in_library;
    Lock lock(mutex_);
    if (ended_ < point && limit.count() > 0) {
      check_may_block();
      if (current_.task) wait_briefly(lock);
    }
    if (ended_ < point && !drive_until(point, deadline_after(limit), lock)) return false;
    if (error_ && failed_at_ <= point) std::rethrow_exception(error_);
    return true;
  }

  void abort() {
    const Followers followers;
    Lock lock(mutex_);
    if (ended_ == added_) return;
    if (!error_) {
      error_ = std::make_exception_ptr(
          Error(ErrorCode::aborted, "the stream was aborted before its work had ended."));
      failed_at_ = ended_ + 1;
    }
    const Item blocker = current_;
    const std::uint64_t number = ended_ + 1;
    lock.unlock();
    if (blocker.other) finish(number, nullptr);
    if (!blocker.task) return;
    blocker.comm->check_process();
    blocker.comm->group->abort(", by aborting its stream.");
  }

 private:
  using Lock = std::unique_lock<std::mutex>;
  // A stream that we wait for does not tell us when it starts a call that we could drive.
  static constexpr std::chrono::milliseconds recheck{10};

  // An item of another queue that waits for a point in ours.
  struct Follower {
    std::shared_ptr<StreamQueue> queue;
    std::uint64_t number;
    std::exception_ptr outcome{};
  };

  // Streams that follow ours go on after ours has, and in a loop, since they too may have
  // followers.
  class Followers {
   public:
    Followers() : outermost_(active_ == nullptr) {
      if (outermost_) active_ = this;
    }
    ~Followers() {
      if (!outermost_) return;
      while (!due_.empty()) {
        const Follower next = std::move(due_.front());
        due_.pop_front();
        next.queue->finish(next.number, next.outcome);
      }
      active_ = nullptr;
    }
    // Allocates nothing, since a follower that was dropped would wait for ever.
    static void add(std::list<Follower>& reached, const std::exception_ptr& outcome) {
      for (Follower& each : reached) each.outcome = outcome;
      active_->due_.splice(active_->due_.end(), reached);
    }

   private:
    static inline thread_local Followers* active_ = nullptr;
    InLibrary in_library_;
    bool outermost_;
    std::list<Follower> due_;
  };

  std::shared_ptr<AsyncTask> make_task(const CommImpl& comm, std::span<const Call> calls) {
    if (last_task_.use_count() != 1) {
      return last_task_ = std::make_shared<AsyncTask>(calls, comm.rank, comm.size());
    }
    // The copy comes first: unlike the count, it orders us after the task's last user.
    std::shared_ptr<AsyncTask> task = last_task_;
    task->reset(calls, comm.rank, comm.size());
    return task;
  }

  void add(Item&& item, Lock& lock) {
    if (ended_ == end()) {
      added_.store(end() + 1, std::memory_order_relaxed);
      return work(std::move(item), lock);
    }
    const Item& queued = items_.emplace_back(std::move(item));
    // Otherwise a later call could overtake it on one rank and not on another.
    if (queued.task && queued.task->is_collective()) {
      queued.comm->group->hold(queued.task->requests().front());
    }
    added_.store(end() + 1, std::memory_order_relaxed);
  }

  void wait_briefly(Lock& lock) {
    std::shared_ptr<CommImpl> comm = current_.comm;
    lock.unlock();
    comm->check_process();
    comm->context.progress.wait_briefly(*comm->group);
    comm = nullptr;
    lock.lock();
  }

  bool drive_until(std::uint64_t point, Clock::time_point deadline, Lock& lock) {
    for (const Clock::time_point began = Clock::now();;) {
      const std::uint64_t ended = ended_;
      Item blocker = current_;
      const bool had_blocker = blocker.task || blocker.other;
      lock.unlock();
      const bool drove = drive(std::move(blocker), deadline);
      if (!drove && deadline > began && Clock::now() - began > recheck) check_interrupt();
      lock.lock();
      if (ended_ >= point) return true;
      const Clock::time_point now = Clock::now();
      if (now >= deadline) return false;
      // Otherwise another thread is running a function, or is about to move on.
      const auto moved = [&] {
        return ended_ != ended || (!had_blocker && (current_.task || current_.other));
      };
      if (!drove) changed_.wait_until(lock, std::min(deadline, now + recheck), moved);
      if (ended_ >= point) return true;
    }
  }

  // False if no unfinished call holds the item up.
  static bool drive(Item item, Clock::time_point deadline) {
    // To the end of a chain of streams, by a loop since it may be long. Pending events can close it
    // into a ring, which a marker that moves at ever longer intervals finds.
    std::shared_ptr<StreamQueue> marker;
    std::uint64_t marked = 0;
    for (std::size_t steps = 1; const std::shared_ptr<StreamQueue> other = item.other; ++steps) {
      Lock lock(other->mutex_);
      const std::uint64_t number = other->ended_ + 1;
      if (number > item.point) return false;
      item = other->current_;
      lock.unlock();
      if (other == marker) {
        // Unless it has moved on meanwhile, that item waits for its own end.
        if (number == marked) other->finish(number, ring_error());
        return false;
      }
      if (!std::has_single_bit(steps)) continue;
      marker = other;
      marked = number;
    }
    // Aborting a stream of the chain would not end this call.
    if (marker) deadline = std::min(deadline, Clock::now() + recheck);
    if (!item.task || item.task->done()) return false;
    item.comm->check_process();
    item.comm->context.progress.wait(*item.comm->group, *item.task, deadline,
                                     /*resumes=*/true);
    return true;
  }

  static std::exception_ptr ring_error() {
    return std::make_exception_ptr(
        Error(ErrorCode::timeout,
              "the stream would wait for ever: its events form a ring, in which each is recorded "
              "after a wait for the next."));
  }

  // Runs items from this one on, until one has to wait. It takes over the lock, and releases it
  // whenever other code may run.
  void work(Item item, Lock& lock) {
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
      if (!ended || !note_end(number, error, lock)) return;
      item = take_next();
    }
  }

  Item take_next() {
    Item item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

  // True if the item has ended already. Otherwise `finish` is called when it does.
  bool start(const Item& item, std::uint64_t number, std::exception_ptr& error) {
    try {
      if (item.function) {
        error = run_callback(item.function);
      } else if (item.task) {
        item.comm->group->start(item.task);
        // Small enough for a `std::function` to hold in place.
        const auto resume = [this, number](const std::exception_ptr& outcome) {
          const std::shared_ptr<StreamQueue> self = std::move(self_);
          finish(number, outcome);
        };
        if (!item.task->done() && item.task->call_at_end(resume)) return false;
        // A thread that waits for the stream may already be asleep on this call.
        item.comm->context.progress.wake_drivers();
        error = item.task->error();
      } else if (item.other) {
        if (item.other->follow(item.point, {shared_from_this(), number}, error)) return false;
      }
    } catch (...) {
      error = std::current_exception();
    }
    return true;
  }

  void finish(std::uint64_t number, const std::exception_ptr& error) {
    const Followers followers;
    Lock lock(mutex_, std::defer_lock);
    if (note_end(number, error, lock)) work(take_next(), lock);
  }

  // Called without the lock. True, with the lock, if it falls to the caller to start the next item.
  bool note_end(std::uint64_t number, const std::exception_ptr& error, Lock& lock) {
    lock.lock();
    // A wait that was cut short ends twice.
    if (ended_ >= number) return false;
    Item finished = std::exchange(current_, {});
    const std::shared_ptr<StreamQueue> self = std::move(self_);
    ended_ = number;
    if (error && !error_) {
      error_ = error;
      failed_at_ = number;
    }
    // If not, the next `add` finds the queue idle, and starts it.
    const bool has_more = ended_ < end();
    if (auto reached = followers_.extract(number)) Followers::add(reached.mapped(), error_);
    changed_.notify_all();
    lock.unlock();
    finished = {};
    if (has_more) lock.lock();
    return has_more;
  }

  // False, with the point's error, if it has been reached.
  bool follow(std::uint64_t point, Follower follower, std::exception_ptr& error) {
    const std::lock_guard lock(mutex_);
    if (ended_ < point) {
      followers_[point].push_back(std::move(follower));
    } else if (failed_at_ <= point) {
      error = error_;
    }
    return ended_ < point;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Item> items_;             // Not yet started.
  Item current_;                       // If it is one that waits.
  std::shared_ptr<StreamQueue> self_;  // While that is a call. Whoever ends the call takes it.
  std::shared_ptr<AsyncTask> last_task_;
  std::atomic<std::uint64_t> added_;  // Written under the lock.
  std::uint64_t ended_ = 0;
  bool is_pending_;
  std::exception_ptr error_;
  std::uint64_t failed_at_ = 0;
  std::map<std::uint64_t, std::list<Follower>> followers_;
};

}  // namespace detail

using detail::StreamQueue;

Stream::Stream() : queue_(std::make_shared<StreamQueue>()) {}

StreamCalls Stream::on(Communicator communicator) const { return {*this, std::move(communicator)}; }

// These hold the queue themselves, since a function that they reach may destroy this stream.
void Stream::then(std::function<void()> function) const {
  if (function) std::shared_ptr(queue_)->add({.function = std::move(function)});
}

void Stream::wait(const Event& event) const {
  if (event.queue_) std::shared_ptr(queue_)->add({.other = event.queue_, .point = event.point_});
}

void Stream::abort() const { std::shared_ptr(queue_)->abort(); }

Event Stream::record() const {
  Event event;
  event.queue_ = queue_;
  event.point_ = queue_->end();
  return event;
}

Event Event::pending() {
  Event event;
  event.queue_ = std::make_shared<StreamQueue>(true);
  event.point_ = 1;
  event.promise_ = {nullptr, [queue = event.queue_](void* /*none*/) {
                      queue->supply({.function = [] {
                        detail::fail(ErrorCode::aborted,
                                     "a pending event was destroyed before it was resolved.");
                      }});
                    }};
  return event;
}

void Event::resolve(const Event& other) const {
  if (queue_ && std::shared_ptr(queue_)->supply({.other = other.queue_, .point = other.point_}))
    return;
  detail::fail(ErrorCode::invalid_argument, "resolve: the event is not pending.");
}

bool Event::test() const { return wait_for(Seconds(0)); }
void Event::wait() const { wait_for(Seconds::max()); }

bool Event::wait_for(std::chrono::duration<double> limit) const {
  return !queue_ || queue_->wait(point_, limit);
}

void StreamCalls::run(const Call& call) const { add({&call, 1}); }
void StreamCalls::run(const Batch& batch) const { add(batch.calls()); }

void StreamCalls::add(std::span<const Call> calls) const {
  const auto& comm = detail::CommImpl::of(communicator_);
  comm->check_process();
  stream_.queue_->add(comm, calls);
}

}  // namespace shoal
