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

#include "engine/shape.hpp"

namespace shoal::detail {

class Task;

// Copies the arrays of an uneven call into `storage`, and points the call at them.
void keep_parts(Call& call, std::vector<std::size_t>& storage);

// One call. Its group's token guards it from submission to its end.
struct Request {
  const Call* call;
  Shape shape;
  Task* task;
  Request* next = nullptr;
};

// First in, first out, through `Request::next`, so that queueing allocates nothing.
class RequestList {
 public:
  RequestList() = default;
  RequestList(const RequestList&) = delete;
  RequestList& operator=(const RequestList&) = delete;

  bool empty() const { return first_ == nullptr; }
  Request* front() const { return first_; }
  void push(Request& request) {
    request.next = nullptr;
    *end_ = &request;
    end_ = &request.next;
  }
  // To walk the list while removing: start at `head`, and go on at `&(*link)->next`.
  Request** head() { return &first_; }
  Request& remove(Request** link) {
    Request& request = **link;
    *link = request.next;
    if (end_ == &request.next) end_ = link;
    return request;
  }
  Request& pop() { return remove(head()); }

 private:
  Request* first_ = nullptr;
  Request** end_ = &first_;
};

// What a caller waits for: one request, or a batch. A blocking call's is on its stack.
class Task {
 public:
  explicit Task(std::size_t requests) : unfinished_(requests), done_(requests == 0) {}

  bool done() const { return done_.load(std::memory_order_acquire); }
  // Once done.
  const std::exception_ptr& error() const { return error_; }
  void throw_if_failed() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  friend class AsyncTask;
  friend class Endings;

  std::size_t unfinished_;
  std::atomic<bool> done_;
  bool is_async_ = false;
  std::exception_ptr error_;
};

// A task that owns copies of its calls, and lives at least until it has ended.
class AsyncTask : public Task {
 public:
  using Callback = std::function<void(std::exception_ptr)>;

  // Throws if any call is invalid.
  AsyncTask(std::span<const Call> calls, int rank, int size) : Task(0) { reset(calls, rank, size); }
  // Makes a new task in the memory of one that has ended, and that nobody else holds.
  void reset(std::span<const Call> calls, int rank, int size);

  std::span<Request> requests() { return requests_; }
  static void keep_until_ended(const std::shared_ptr<AsyncTask>& task) { task->self_ = task; }
  // False if the task has ended already: then the callback is not run.
  bool call_at_end(const Callback& callback);

 private:
  friend class Endings;
  void run_callbacks();

  std::vector<Call> calls_;
  std::vector<std::size_t> parts_;
  std::vector<Fusion> fusions_;
  std::vector<Request> requests_;
  std::mutex mutex_;
  Callback first_callback_;  // Apart, since most tasks have no other.
  std::vector<Callback> callbacks_;
  std::shared_ptr<AsyncTask> self_;
  AsyncTask* next_ended_ = nullptr;
};

// Ends requests under a token, and keeps their callbacks for when it has been released.
class Endings {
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
