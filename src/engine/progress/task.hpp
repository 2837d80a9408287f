// What a caller waits for, and how the engine ends it.
#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <memory>
#include <span>
#include <vector>

#include "engine/progress/request.hpp"
#include "engine/trace/call_tracer.hpp"
#include "support/completion.hpp"

namespace shoal::detail {

// One `Completion` for the requests of a call or a batch. A blocking call's task is on its stack.
// The public `Handle` points to an `AsyncTask`.
class Task : protected Completion {
 public:
  // The requests must outlive the task.
  explicit Task(std::span<Request> requests) { own(requests); }

  std::span<Request> requests() const { return requests_; }
  bool is_collective() const {
    return !requests_.empty() && !is_point_to_point(requests_.front().call->collective);
  }
  bool is_async() const { return is_async_; }
  bool has_waiter() const { return !is_async_ || waiters_ != 0; }
  // Whether the program may be waiting for it, also through a callback.
  bool is_awaited() const { return has_waiter() || has_callback(); }

  using Completion::done;
  using Completion::error;
  using Completion::throw_if_failed;

 private:
  friend class AsyncTask;
  friend class CompletionList;
  friend class Progress;

  Task() = default;
  void own(std::span<Request> requests) {
    for (Request& request : requests) request.task = this;
    requests_ = requests;
    unfinished_ = requests.size();
    if (requests.empty()) set_done();
  }

  std::span<Request> requests_;
  std::size_t unfinished_ = 0;
  bool is_async_ = false;
  std::atomic<int> waiters_{0};
  // The last wait that reached its deadline, which a later wait may resume.
  std::atomic<Clock::time_point> wait_began_{};
  std::atomic<Clock::time_point> wait_ended_{};
};

// A task that owns copies of its calls, and lives at least until it has ended.
class AsyncTask : public Task {
 public:
  using Completion::add_callback;
  using Completion::Callback;

  // Throws if any call is invalid.
  AsyncTask(std::span<const Call> calls, int rank, int size) { reset(calls, rank, size); }
  // Reuses the memory of a task that has ended, and that no other thread holds.
  void reset(std::span<const Call> calls, int rank, int size);

  static void keep_until_ended(const std::shared_ptr<AsyncTask>& task) { task->self_ = task; }

 private:
  friend class CompletionList;

  std::vector<OwnedCall> calls_;
  std::vector<Request> own_requests_;
  std::shared_ptr<AsyncTask> self_;
  AsyncTask* next_ended_ = nullptr;
};

// Ends requests under a group's lock, and defers their callbacks until that has been released.
class CompletionList {
 public:
  // The request may be gone on return, since its task's waiter may have left.
  void end(Request& request) {
    if (request.tracer != nullptr) [[unlikely]]
      request.tracer->on_end(request, nullptr);
    count_as_ended(*request.task);
  }
  void fail(Request& request, const std::exception_ptr& error) {
    if (request.tracer != nullptr) request.tracer->on_end(request, error);
    request.task->set_error(error);
    count_as_ended(*request.task);
  }
  bool any() const { return any_; }
  void run_callbacks() {
    if (first_ != nullptr) run_all();
  }

 private:
  void count_as_ended(Task& task) {
    any_ = true;
    if (--task.unfinished_ != 0) return;
    if (task.is_async_) {
      AsyncTask*& link = first_ == nullptr ? first_ : last_->next_ended_;
      last_ = link = static_cast<AsyncTask*>(&task);
    }
    task.set_done();
  }
  void run_all();

  bool any_ = false;
  AsyncTask* first_ = nullptr;
  AsyncTask* last_ = nullptr;
};

}  // namespace shoal::detail
