// The ordered queue of asynchronous work behind `Stream` and `Event`.
//
// Items are numbered from 1, and run one at a time. A *point* is an item's number, and is reached
// when that item has ended; an event is a queue and a point. The queue has no thread: whichever
// thread adds to an idle queue, or ends its current item, starts the next one.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "comm/comm_impl.hpp"

namespace shoal::detail {

class StreamQueue;

// A call (`comm` and `task`), a function, a wait (`awaited` and `point`), or nothing at all.
struct StreamItem {
  std::shared_ptr<CommImpl> comm{};
  std::shared_ptr<AsyncTask> task{};
  std::function<void()> function{};
  std::shared_ptr<StreamQueue> awaited{};
  std::uint64_t point = 0;
};

// Any thread may use it. No user code runs under its mutex, and no thread locks two queues at once.
class StreamQueue : public std::enable_shared_from_this<StreamQueue> {
 public:
  // A pending queue stands for a pending event: it has one item, which `resolve` gives later.
  explicit StreamQueue(bool is_pending = false) : added_(is_pending), is_pending_(is_pending) {}

  void add(StreamItem item);
  // On an idle queue, this allocates nothing.
  void add(const std::shared_ptr<CommImpl>& comm, std::span<const Call> calls);
  // False if the queue is not pending.
  bool resolve(StreamItem item);
  std::uint64_t last_added() const { return added_.load(std::memory_order_relaxed); }

  // Whether `point` was reached within `limit`. Throws the error of any item up to it. Meanwhile it
  // drives the call that blocks the queue, rather than leave that to the progress thread.
  bool wait(std::uint64_t point, Seconds limit);
  void abort();

 private:
  using Lock = std::unique_lock<std::mutex>;
  class ResumeScope;

  // Item `number` of another queue, which waits for a point of this one.
  struct Dependent {
    std::shared_ptr<StreamQueue> queue;
    std::uint64_t number;
    std::exception_ptr error{};
  };

  // Running items.
  std::shared_ptr<AsyncTask> make_task(const CommImpl& comm, std::span<const Call> calls);
  void enqueue(StreamItem&& item, Lock& lock);
  StreamItem take_next();
  void run_from(StreamItem item, Lock& lock);
  bool start(const StreamItem& item, std::uint64_t number, std::exception_ptr& error);
  bool add_dependent(std::uint64_t point, Dependent dependent, std::exception_ptr& error);
  bool record_end(std::uint64_t number, const std::exception_ptr& error, Lock& lock);
  void finish(std::uint64_t number, const std::exception_ptr& error);

  // Waiting.
  void spin_briefly(Lock& lock);
  bool drive_until(std::uint64_t point, Clock::time_point deadline, Lock& lock);
  static bool drive(StreamItem item, Clock::time_point deadline);
  static StreamItem find_blocker(StreamItem item);

  std::mutex mutex_;
  std::condition_variable changed_;  // Notified when an item starts or ends.
  std::deque<StreamItem> items_;     // Not yet started.
  StreamItem current_;               // The started item, if it is a call or a wait.
  // Keeps the queue alive while `current_` is a call. The thread that ends the call takes it.
  std::shared_ptr<StreamQueue> self_;
  std::shared_ptr<AsyncTask> last_task_;  // Kept for reuse.
  std::atomic<std::uint64_t> added_;      // Written only under the mutex.
  std::uint64_t ended_ = 0;
  bool is_pending_;
  std::exception_ptr error_;  // The first error, which item `failed_at_` caused.
  std::uint64_t failed_at_ = 0;
  std::map<std::uint64_t, std::list<Dependent>> dependents_;  // By the point that they wait for.
};

}  // namespace shoal::detail
