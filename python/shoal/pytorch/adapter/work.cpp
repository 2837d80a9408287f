#include "work.hpp"

#include <ATen/record_function.h>

#include "errors.hpp"
#include "futures.hpp"

namespace shoal::pytorch {

WorkShoal::WorkShoal(c10d::OpType type, const char* title, at::TensorList inputs,
                     std::vector<at::Tensor> results)
    : c10d::Work(-1, type, at::hasCallbacks() ? title : nullptr,
                 at::hasCallbacks() ? std::optional(inputs.vec()) : std::nullopt),
      title_(title),
      results_(std::move(results)) {}

WorkShoal::~WorkShoal() {
  try {
    if (state_) state_->finish_in_background();
  } catch (const Error&) {
    // Either this is a forked child, in which nothing uses the buffers, or no pool thread could
    // start. In that case the calls have ended, and the task stays queued for the next thread.
  }
}

void WorkShoal::attach(StatePointer state) {
  state_ = std::move(state);
  stream_ = state_->stream();
}

void WorkShoal::attach(c10::Stream stream) {
  stream_ = stream;
  ready_event_.emplace(stream);
}

const ReadyEvent* WorkShoal::ready_event() const {
  if (state_) return state_->ready_event();
  return ready_event_ ? &*ready_event_ : nullptr;
}

void WorkShoal::use_results() const {
  if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
  if (const ReadyEvent* results = ready_event()) results->block_current_stream();
}

bool WorkShoal::ends_by(Clock::time_point deadline) {
  if (!state_) return true;
  if (!state_->wait_until(deadline)) return false;
  std::unique_lock lock(mutex_);
  const c10::intrusive_ptr<Future> future = future_;
  lock.unlock();
  // Another thread may be just about to complete it.
  if (future && deadline == Clock::time_point::min()) return future->completed();
  if (future) future->wait();
  return true;
}

bool WorkShoal::isCompleted() {
  return ends_by(Clock::time_point::min()) &&
         (ready_event() == nullptr || ready_event()->is_reached());
}

bool WorkShoal::wait(std::chrono::milliseconds timeout) {
  if (!ends_by(timeout == kNoTimeout ? Clock::time_point::max() : deadline_after(timeout))) {
    with_torch_errors([&] {
      fail(ErrorCode::timeout, "the wait for ", title_, ": it timed out after ",
           std::chrono::duration<double>(timeout).count(), " s. The call goes on.");
    });
  }
  use_results();
  synchronize();
  return true;
}

int WorkShoal::sourceRank() const {
  TORCH_CHECK(state_ && state_->is_finished() && state_->source() != any_source,
              "Shoal: only a completed receive has a source rank.");
  return state_->source();
}

std::vector<at::Tensor> WorkShoal::result() {
  TORCH_CHECK(ends_by(Clock::time_point::min()), "Shoal: ", title_,
              " has not completed. Wait for it first.");
  use_results();
  return results_;
}

void WorkShoal::abort() {
  if (state_) with_torch_errors([&] { state_->abort(); });
}

c10::intrusive_ptr<Future> WorkShoal::getFuture() {
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  future_ = c10::make_intrusive<Future>(
      c10::ListType::ofTensors(),
      stream_ ? std::vector{stream_->device()} : std::vector<c10::Device>());
  lock.unlock();
  if (state_) {
    state_->set_future(future_, results_);
    futures::track(future_, state_);
  } else {
    complete(*future_, results_, nullptr, stream_);
  }
  return future_;
}

}  // namespace shoal::pytorch
