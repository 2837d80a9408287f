// Calls in flight, and how their ends are told.
#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "engine/progress/request.hpp"
#include "support/clock.hpp"

namespace shoal::detail {

// What a caller waits for: one request, or a batch. A blocking call's is on its stack.
class Task {
 public:
  Task() = default;
  // Makes these its requests. They must outlive it.
  explicit Task(std::span<Request> requests) { own(requests); }

  std::span<Request> requests() const { return requests_; }
  bool is_collective() const {
    return !requests_.empty() && !is_point_to_point(requests_.front().call->collective);
  }
  bool has_waiter() const { return !is_async_ || waiters_ != 0; }
  // Whether the program may be waiting for it, also through a callback.
  bool is_awaited() const { return has_waiter() || has_callback_; }

  bool done() const { return done_.load(std::memory_order_acquire); }
  // Once done.
  const std::exception_ptr& error() const { return error_; }
  void throw_if_failed() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  friend class AsyncTask;
  friend class CompletionList;
  friend class Progress;

  void own(std::span<Request> requests) {
    for (Request& request : requests) request.task = this;
    requests_ = requests;
    unfinished_ = requests.size();
    done_.store(requests.empty(), std::memory_order_relaxed);
  }

  std::span<Request> requests_;
  std::size_t unfinished_ = 0;
  std::atomic<bool> done_{true};
  bool is_async_ = false;
  std::atomic<bool> has_callback_{false};
  std::atomic<int> waiters_{0};
  // Of the last wait that reached its deadline.
  std::atomic<Clock::time_point> wait_began_{};
  std::atomic<Clock::time_point> wait_ended_{};
  std::exception_ptr error_;
};

// A task that owns copies of its calls, and lives at least until it has ended.
class AsyncTask : public Task {
 public:
  using Callback = std::function<void(std::exception_ptr)>;

  // Throws if any call is invalid.
  AsyncTask(std::span<const Call> calls, int rank, int size) { reset(calls, rank, size); }
  // Makes a new task in the memory of one that has ended, and that nobody else holds.
  void reset(std::span<const Call> calls, int rank, int size);

  static void keep_until_ended(const std::shared_ptr<AsyncTask>& task) { task->self_ = task; }
  // False if the task has ended already: then the callback is not run.
  bool call_at_end(const Callback& callback);

 private:
  friend class CompletionList;
  void run_callbacks();

  std::vector<OwnedCall> calls_;
  std::vector<Request> own_requests_;
  std::mutex mutex_;
  Callback first_callback_;  // Apart, since most tasks have no other.
  std::vector<Callback> callbacks_;
  std::shared_ptr<AsyncTask> self_;
  AsyncTask* next_ended_ = nullptr;
};

// Ends requests under a token, and keeps their callbacks for when it has been released.
class CompletionList {
 public:
  // The request may be gone on return.
  void end(Request& request) {
    Task& task = *request.task;
    any_ = true;
    if (--task.unfinished_ != 0) return;
    if (task.is_async_) keep(static_cast<AsyncTask&>(task));
    task.done_.store(true, std::memory_order_release);
  }
  void fail(Request& request, const std::exception_ptr& error) {
    request.task->error_ = error;
    end(request);
  }
  bool any() const { return any_; }
  void run_callbacks() {
    if (first_ != nullptr) run_all();
  }

 private:
  void keep(AsyncTask& task);
  void run_all();

  bool any_ = false;
  AsyncTask* first_ = nullptr;
  AsyncTask* last_ = nullptr;
};

}  // namespace shoal::detail
