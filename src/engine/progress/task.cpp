#include "engine/progress/task.hpp"

#include <utility>

#include "engine/progress/callbacks.hpp"
#include "engine/progress/reservation.hpp"

namespace shoal::detail {

void AsyncTask::reset(std::span<const Call> calls, int rank, int size) {
  is_async_ = true;
  has_callback_.store(false, std::memory_order_relaxed);
  wait_ended_.store({}, std::memory_order_relaxed);
  error_ = nullptr;
  next_ended_ = nullptr;
  calls_.resize(calls.size());
  own_requests_.clear();
  own_requests_.reserve(calls.size());
  for (std::size_t index = 0; index < calls.size(); ++index) {
    own_requests_.push_back({&*calls_[index], check_call(calls[index], rank, size)});
    calls_[index].assign(calls[index]);
  }
  own(own_requests_);
}

bool AsyncTask::call_at_end(const Callback& callback) {
  const std::lock_guard lock(mutex_);
  // Whoever ends the task takes the mutex afterwards, and so finds what is added here.
  if (done()) return false;
  has_callback_.store(true, std::memory_order_relaxed);
  if (first_callback_) {
    callbacks_.push_back(callback);
  } else {
    first_callback_ = callback;
  }
  return true;
}

void AsyncTask::run_callbacks() {
  std::unique_lock lock(mutex_);
  const std::vector<Callback> callbacks = std::move(callbacks_);
  const Callback first = std::exchange(first_callback_, nullptr);
  lock.unlock();
  if (first) run_completion(first, error());
  for (const Callback& callback : callbacks) run_completion(callback, error());
}

void CompletionList::keep(AsyncTask& task) {
  (first_ == nullptr ? first_ : last_->next_ended_) = &task;
  last_ = &task;
}

void CompletionList::run_all() {
  // These callbacks have nothing to do with one that this thread may be in.
  const Reservation::Use none(nullptr);
  while (first_ != nullptr) {
    const std::shared_ptr<AsyncTask> task = std::move(first_->self_);
    first_ = task->next_ended_;
    task->run_callbacks();
  }
}

}  // namespace shoal::detail
