#include "engine/progress/task.hpp"

#include <utility>

#include "engine/progress/callbacks.hpp"
#include "engine/progress/reservation.hpp"

namespace shoal::detail {

void AsyncTask::reset(std::span<const Call> calls, int rank, int size) {
  is_async_ = true;
  wait_ended_.store({}, std::memory_order_relaxed);
  next_ended_ = nullptr;
  calls_.resize(calls.size());
  own_requests_.clear();
  own_requests_.reserve(calls.size());
  for (std::size_t index = 0; index < calls.size(); ++index) {
    own_requests_.push_back({&*calls_[index], check_call(calls[index], rank, size)});
    calls_[index].assign(calls[index]);
  }
  Completion::reset();
  own(own_requests_);
}

void CompletionList::run_all() {
  // These callbacks have nothing to do with one that this thread may be in.
  const Reservation::Use none(nullptr);
  while (first_ != nullptr) {
    const std::shared_ptr<AsyncTask> task = std::move(first_->self_);
    first_ = task->next_ended_;
    task->notify(run_completion);
  }
}

}  // namespace shoal::detail
