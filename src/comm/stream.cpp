#include "shoal/stream.hpp"

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "comm/membership.hpp"
#include "engine/callbacks.hpp"

namespace shoal {

using detail::AsyncTask;
using detail::Clock;
using detail::Membership;

// Items are numbered from 1. The queue has no thread: whoever adds to an idle queue, or ends its
// current item, starts the next.
class Stream::Queue : public std::enable_shared_from_this<Queue> {
 public:
  // One of a call, a function, and a point in a queue to wait for.
  struct Item {
    std::shared_ptr<Membership> membership{};
    std::shared_ptr<AsyncTask> task{};
    std::function<void()> function{};
    std::shared_ptr<Queue> other{};
    std::uint64_t point = 0;
  };

  void add(Item item) {
    const Followers followers;
    std::unique_lock lock(mutex_);
    items_.push_back(std::move(item));
    if (++added_ == ended_ + 1) work(lock);
  }

  bool has_reached(std::uint64_t point) {
    const std::lock_guard lock(mutex_);
    return ended_ >= point;
  }
  std::uint64_t end() {
    const std::lock_guard lock(mutex_);
    return added_;
  }

  // Drives what holds the queue up, rather than leave that to a helper.
  bool wait(std::uint64_t point, Clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    while (ended_ < point) {
      const std::uint64_t ended = ended_;
      Item blocker = blocker_;
      const bool had_blocker = blocker.task || blocker.other;
      lock.unlock();
      const bool drove = drive(std::move(blocker), deadline);
      lock.lock();
      // Otherwise another thread is running a function, or is about to move on.
      const auto moved = [&] {
        return ended_ != ended || (!had_blocker && (blocker_.task || blocker_.other));
      };
      const Clock::time_point now = Clock::now();
      if (now >= deadline) break;
      if (!drove) changed_.wait_until(lock, std::min(deadline, now + recheck), moved);
    }
    return ended_ >= point;
  }

  std::exception_ptr error_before(std::uint64_t point) {
    const std::lock_guard lock(mutex_);
    return failed_at_ <= point ? error_ : nullptr;
  }

 private:
  using Callback = AsyncTask::Callback;
  // A stream that we wait for does not tell us when it starts a call that we could drive.
  static constexpr std::chrono::milliseconds recheck{10};

  // False if no unfinished call holds the item up.
  static bool drive(Item item, Clock::time_point deadline) {
    // To the end of a chain of streams, by a loop since it may be long.
    while (const std::shared_ptr<Queue> other = item.other) {
      const std::lock_guard lock(other->mutex_);
      if (other->ended_ >= item.point) return false;
      item = other->blocker_;
    }
    if (!item.task || item.task->done()) return false;
    item.membership->check_process();
    item.membership->context.progress.wait(*item.task, deadline);
    return true;
  }

  // Streams that follow ours go on after ours has, and in a loop, since they too may have
  // followers.
  class Followers {
   public:
    Followers() : outermost_(current_ == nullptr) {
      if (outermost_) current_ = this;
    }
    ~Followers() {
      if (!outermost_) return;
      while (!due_.empty()) {
        for (const auto& [follower, outcome] : std::exchange(due_, {})) follower(outcome);
      }
      current_ = nullptr;
    }
    static void add(Callback follower, const std::exception_ptr& outcome) {
      current_->due_.emplace_back(std::move(follower), outcome);
    }

   private:
    static inline thread_local Followers* current_ = nullptr;
    bool outermost_;
    std::vector<std::pair<Callback, std::exception_ptr>> due_;
  };

  // Runs items until one has to wait. The lock is released whenever other code may run.
  void work(std::unique_lock<std::mutex>& lock) {
    while (ended_ < added_) {
      Item item = std::move(items_.front());
      items_.pop_front();
      const bool skip = error_ != nullptr;
      if (!skip && !item.function) blocker_ = item;
      changed_.notify_all();
      lock.unlock();
      std::exception_ptr error;
      if (skip && item.task)
        item.membership->group->abort(": its stream skipped a call after an error.");
      const bool ended = skip || start(item, error);
      item = {};
      if (!ended) return;
      if (!note_end(lock, error)) return;
    }
  }

  // True if the item has ended already. Otherwise `resume` is called when it does.
  bool start(const Item& item, std::exception_ptr& error) {
    const auto resume = [&] {
      return [self = shared_from_this()](const std::exception_ptr& outcome) {
        const Followers followers;
        std::unique_lock lock(self->mutex_, std::defer_lock);
        if (self->note_end(lock, outcome)) self->work(lock);
      };
    };
    try {
      if (item.function) {
        error = detail::run_callback(item.function);
      } else if (item.task) {
        item.membership->group->start(item.task);
        if (!item.task->done() && item.task->call_at_end(resume())) return false;
        // A thread that waits for the stream may already be asleep on this call.
        item.membership->context.progress.wake_drivers();
        error = item.task->error();
      } else {
        if (item.other->call_at(item.point, resume())) return false;
        error = item.other->error_before(item.point);
      }
    } catch (...) {
      error = std::current_exception();
    }
    return true;
  }

  // Called without the lock. True, with the lock, if it falls to the caller to start the next item.
  bool note_end(std::unique_lock<std::mutex>& lock, const std::exception_ptr& error) {
    lock.lock();
    Item finished = std::exchange(blocker_, {});
    ++ended_;
    if (error) {
      error_ = error;
      failed_at_ = ended_;
    }
    // If not, the next `add` finds the queue idle, and starts it.
    const bool has_more = ended_ < added_;
    const std::exception_ptr outcome = error_;
    auto followers = followers_.extract(ended_);
    changed_.notify_all();
    lock.unlock();
    finished = {};
    if (followers) {
      for (Callback& follower : followers.mapped()) Followers::add(std::move(follower), outcome);
    }
    if (has_more) lock.lock();
    return has_more;
  }

  // False if the point has been reached.
  bool call_at(std::uint64_t point, Callback callback) {
    const std::lock_guard lock(mutex_);
    if (ended_ >= point) return false;
    followers_[point].push_back(std::move(callback));
    return true;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Item> items_;  // Not yet started.
  Item blocker_;            // The current item, if it is one that waits.
  std::uint64_t added_ = 0;
  std::uint64_t ended_ = 0;
  std::exception_ptr error_;
  std::uint64_t failed_at_ = 0;
  std::map<std::uint64_t, std::vector<Callback>> followers_;
};

Stream::Stream() : queue_(std::make_shared<Queue>()) {}

StreamCalls Stream::on(Communicator communicator) const { return {*this, std::move(communicator)}; }

void Stream::then(std::function<void()> function) const {
  if (function) std::shared_ptr(queue_)->add({.function = std::move(function)});
}

struct Event::State {
  std::shared_ptr<Stream::Queue> queue;
  std::uint64_t point;
};

Event Stream::record() const {
  Event event;
  event.state_ = std::make_shared<Event::State>(Event::State{queue_, queue_->end()});
  return event;
}

void Stream::wait(const Event& event) const {
  if (event.state_) queue_->add({.other = event.state_->queue, .point = event.state_->point});
}

bool Event::test() const { return wait_for(detail::Seconds(0)); }
void Event::wait() const { wait_for(detail::Seconds::max()); }

bool Event::wait_for(std::chrono::duration<double> limit) const {
  if (!state_) return true;
  if (limit.count() > 0 && !state_->queue->has_reached(state_->point)) detail::check_may_block();
  if (!state_->queue->wait(state_->point, detail::deadline_after(limit))) return false;
  if (const auto error = state_->queue->error_before(state_->point)) std::rethrow_exception(error);
  return true;
}

void StreamCalls::run(const Call& call) const { add({&call, 1}); }
void StreamCalls::run(const Batch& batch) const { add(batch.calls()); }

void StreamCalls::add(std::span<const Call> calls) const {
  const auto& membership = Membership::of(communicator_);
  membership->check_process();
  stream_.queue_->add(
      {.membership = membership,
       .task = std::make_shared<AsyncTask>(calls, membership->rank, membership->size())});
}

}  // namespace shoal
