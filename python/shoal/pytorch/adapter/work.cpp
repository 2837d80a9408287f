#include "work.hpp"

#include <ATen/record_function.h>

#include "errors.hpp"
#include "futures.hpp"

namespace shoal::pytorch {
namespace {

c10::IValue outcome_of(const WorkState* state) {
  using enum c10d::WorkResult;
  if (state == nullptr || !state->error()) return static_cast<int>(SUCCESS);
  return static_cast<int>(state->has_timed_out() ? TIMEOUT : COMM_ERROR);
}

}  // namespace

WorkShoal::WorkShoal(c10d::OpType type, const char* title, at::TensorList inputs,
                     at::TensorList results)
    : c10d::Work(-1, type, at::hasCallbacks() ? title : nullptr,
                 at::hasCallbacks() ? std::optional(inputs.vec()) : std::nullopt),
      title_(title),
      results_(results.begin(), results.end()) {}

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

bool WorkShoal::ends_within(std::chrono::milliseconds limit) {
  const bool is_long = long_waits_ && limit > long_waits_->usual_timeout();
  const auto comms = is_long ? state_->comms() : std::nullopt;
  if (!comms) return ends_by(deadline_after(limit));
  // With time to spare, so that it is the wait which ends, and not the group.
  const auto longer_timeout = with_torch_errors(
      [&] { return long_waits_->allow(*comms, limit + long_waits_->usual_timeout()); });
  return ends_by(deadline_after(limit));
}

bool WorkShoal::wait(std::chrono::milliseconds timeout) {
  if (!(timeout == kNoTimeout ? ends_by(Clock::time_point::max()) : ends_within(timeout))) {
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
  return results();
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
  // This callback comes first, since one of the program's may wait for the outcome. The state
  // completes the future, and so is alive when the callback runs.
  outcome_ = c10::make_intrusive<Future>(c10::IntType::get());
  future_->addCallback([outcome = outcome_, state = state_.get()](
                           Future& /*results*/) { outcome->markCompleted(outcome_of(state)); },
                       /*uses_future=*/false);
  lock.unlock();
  if (state_) {
    state_->set_future(future_, results());
    futures::track(future_, state_);
  } else {
    complete(*future_, results(), nullptr, stream_);
  }
  return future_;
}

c10::intrusive_ptr<Future> WorkShoal::getFutureResult() {
  getFuture();
  if (state_ && !is_outcome_tracked_.exchange(true)) futures::track(outcome_, state_);
  return outcome_;
}

float WorkShoal::getDuration() const {
  TORCH_CHECK(stopwatch_, "Shoal: ", title_, " was not timed. Call the group's ",
              "_enable_collectives_timing first. A batch of coalesced calls is never timed, nor ",
              "is a call on device memory.");
  TORCH_CHECK(!state_ || state_->is_finished(), "Shoal: ", title_,
              " has not completed. Wait for it first.");
  return stopwatch_->stop();
}

}  // namespace shoal::pytorch
