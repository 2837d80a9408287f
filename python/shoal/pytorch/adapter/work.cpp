#include "work.hpp"

#include <ATen/record_function.h>

#include <system_error>

#include "errors.hpp"
#include "futures.hpp"

namespace shoal::pytorch {

Work::Work(c10d::OpType type, const char* title, at::TensorList inputs,
           std::vector<at::Tensor> results)
    : c10d::Work(-1, type, at::hasCallbacks() ? title : nullptr,
                 at::hasCallbacks() ? std::optional(inputs.vec()) : std::nullopt),
      title_(title),
      results_(std::move(results)) {}

Work::~Work() {
  try {
    if (job_) job_->watch();
  } catch (const Error&) {
    // This is a forked child, in which nothing uses the job's buffers.
  } catch (const std::system_error&) {
    // No completer could start. The job's calls have ended, and it is kept for the next one.
  }
}

void Work::follow(std::shared_ptr<Job> job) {
  job_ = std::move(job);
  stream_ = job_->stream();
}

void Work::follow(c10::Stream stream) {
  stream_ = stream;
  arrival_.emplace(stream);
}

const Arrival* Work::arrival() const {
  if (job_) return job_->arrival();
  return arrival_ ? &*arrival_ : nullptr;
}

void Work::join() const {
  if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
  if (const Arrival* results = arrival()) results->join();
}

bool Work::ends_by(Clock::time_point deadline) {
  if (!job_) return true;
  if (!job_->wait_until(deadline)) return false;
  std::unique_lock lock(mutex_);
  const c10::intrusive_ptr<Future> future = future_;
  lock.unlock();
  // Another thread may be just about to complete it.
  if (future && deadline == Clock::time_point::min()) return future->completed();
  if (future) future->wait();
  return true;
}

bool Work::isCompleted() {
  return ends_by(Clock::time_point::min()) && (arrival() == nullptr || arrival()->has_passed());
}

bool Work::wait(std::chrono::milliseconds timeout) {
  if (!ends_by(timeout == kNoTimeout ? Clock::time_point::max() : deadline_in(timeout))) {
    translating([&] {
      fail(ErrorCode::timeout, "the wait for ", title_, ": it timed out after ",
           std::chrono::duration<double>(timeout).count(), " s. The call goes on.");
    });
  }
  join();
  synchronize();
  return true;
}

int Work::sourceRank() const {
  TORCH_CHECK(job_ && job_->is_settled() && job_->source() != any_source,
              "Shoal: only a completed receive has a source rank.");
  return job_->source();
}

std::vector<at::Tensor> Work::result() {
  TORCH_CHECK(ends_by(Clock::time_point::min()), "Shoal: ", title_,
              " has not completed. Wait for it first.");
  join();
  return results_;
}

void Work::abort() {
  if (job_) translating([&] { job_->abort(); });
}

c10::intrusive_ptr<Future> Work::getFuture() {
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  future_ = c10::make_intrusive<Future>(
      c10::ListType::ofTensors(),
      stream_ ? std::vector{stream_->device()} : std::vector<c10::Device>());
  lock.unlock();
  if (job_) {
    job_->promise(future_, results_);
    futures::track(future_, job_);
  } else {
    complete(*future_, results_, nullptr, stream_);
  }
  return future_;
}

}  // namespace shoal::pytorch
