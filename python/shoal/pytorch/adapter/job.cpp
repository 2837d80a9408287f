#include "job.hpp"

#include <c10/core/StreamGuard.h>

#include "completers.hpp"
#include "errors.hpp"

namespace shoal::pytorch {

void complete(Future& future, std::vector<at::Tensor> results, const std::exception_ptr& error,
              const std::optional<c10::Stream>& stream) {
  if (error) return future.setError(error);
  try {
    const c10::OptionalStreamGuard current(stream);
    future.markCompleted(c10::IValue(std::move(results)));
  } catch (const std::exception&) {
    if (future.completed()) throw;
    // The device has failed. Whoever waits for the future must hear of it.
    future.setError(std::current_exception());
  }
}

Clock::time_point deadline_in(std::chrono::milliseconds limit) {
  return limit > std::chrono::years(100) ? Clock::time_point::max() : Clock::now() + limit;
}

void Remainder::finish() const {
  buffers.deliver();
  if (last_step) last_step();
}

bool Job::Pending::ends_by(Clock::time_point deadline, std::exception_ptr& failure) const {
  try {
    const bool polls = deadline == Clock::time_point::min();
    const Clock::duration limit = polls ? Clock::duration() : deadline - Clock::now();
    if (work) return work->wait_for(follower, limit);
    return polls ? handle.test() : handle.wait_for(limit);
  } catch (...) {
    if (!failure) failure = std::current_exception();
    return true;
  }
}

void Job::start(const Carrier& carrier, const std::optional<Streams>& streams,
                std::span<const Call> calls, std::optional<Hurry> hurry) {
  if (hurry) {
    hurry_ = *hurry;
    expiry_ = deadline_in(hurry->own);
  }
  flight_.carrier = carrier;
  if (streams) {
    stream_ = streams->aside;
    // The job lets go of its tensors while that stream may still use them. That holds through the
    // host too, where the copy to a strided tensor ends with a kernel that nobody waits for.
    remainder_->buffers.record(streams->aside);
  }
  try {
    for (Call call : calls) {
      if (call.collective == Collective::recv) call.source = &source_;
      flight_.calls.push_back(carrier.gpu
                                  ? Pending{{},
                                            carrier.gpu->after(native(streams->caller)).run(call),
                                            native(streams->aside)}
                                  : Pending{carrier.host.async().run(call)});
    }
  } catch (...) {
    // The earlier calls must let go of the buffers.
    if (!flight_.calls.empty()) carrier.abort();
    std::exception_ptr aborted;
    for (const Pending& call : flight_.calls) call.ends_by(Clock::time_point::max(), aborted);
    throw;
  }
}

std::shared_ptr<Job> Job::joining(Jobs parts) {
  auto job = std::make_shared<Job>(Remainder("coalesced calls"), std::move(parts));
  Flight& all = job->flight_;
  for (const auto& part : job->parts_) {
    const Flight flight = part->flight();
    if (flight.carrier && (!all.carrier || flight.carrier->gpu)) all.carrier = flight.carrier;
    all.calls.append(flight.calls.begin(), flight.calls.end());
    if (part->stream_) job->stream_ = part->stream_;
  }
  return job;
}

Job::Flight Job::flight() {
  const std::lock_guard lock(mutex_);
  return flight_;
}

bool Job::wait_until(Clock::time_point deadline) {
  if (is_settled_) return true;
  const Flight flying = flight();
  std::exception_ptr failure;
  for (const Pending& call : flying.calls) {
    if (call.ends_by(std::min(deadline, expiry_), failure)) continue;
    if (Clock::now() < expiry_) return false;
    become_overdue();
    if (!call.ends_by(deadline, failure)) return false;
  }
  for (const auto& part : parts_) {
    part->wait();
    if (!failure) failure = part->error();
  }
  settle(failure);
  return true;
}

void Job::become_overdue() {
  const std::lock_guard lock(mutex_);
  if (is_settled_) return;
  is_overdue_ = true;
  flight_.carrier->set_timeout(hurry_.own);
}

void Job::watch() {
  if (is_settled_ || is_watched_.exchange(true)) return;
  const Flight flying = flight();
  // Emptied by the last callback, so that Shoal's thread is never the one to destroy the job.
  struct Watch {
    std::shared_ptr<Job> job;
    std::atomic<std::size_t> left;
  };
  const auto watch = std::make_shared<Watch>();
  watch->job = shared_from_this();
  watch->left = flying.calls.size() + 1;
  const auto count_down = [watch](const std::exception_ptr& /*error*/) {
    if (--watch->left == 0) completers::post([job = std::move(watch->job)] { job->wait(); });
  };
  for (const Pending& call : flying.calls) {
    call.work ? call.work->then(count_down) : call.handle.then(count_down);
  }
  count_down(nullptr);
}

void Job::promise(c10::intrusive_ptr<Future> future, std::vector<at::Tensor> results) {
  wait_until(completers::are_closed() ? Clock::time_point::max() : Clock::time_point::min());
  std::unique_lock lock(mutex_);
  if (is_settled_) {
    lock.unlock();
    return complete(*future, std::move(results), error_, stream_);
  }
  future_ = std::move(future);
  results_ = std::move(results);
  lock.unlock();
  watch();
}

void Job::abort() {
  if (wait_until(Clock::time_point::min())) return;
  if (const auto carrier = flight().carrier) carrier->abort();
  wait();
}

void Job::settle(const std::exception_ptr& failure) {
  // This may be Shoal's thread, and delivering results waits for a stream.
  std::optional<cuda::RelaxedCaptureMode> relaxed;
  if (stream_) relaxed.emplace();
  std::unique_lock lock(mutex_);
  if (is_settled_) return;
  const auto remainder = std::exchange(remainder_, std::nullopt);
  const Flight landed = std::exchange(flight_, {});
  try {
    if (is_overdue_) landed.carrier->set_timeout(hurry_.usual);
    if (failure) std::rethrow_exception(failure);
    const c10::OptionalStreamGuard current(stream_);
    remainder->finish();
    if (stream_) arrival_.emplace(*stream_);
  } catch (...) {
    error_ = translated(std::current_exception());
  }
  if (remainder->end_profile) remainder->end_profile();
  is_settled_ = true;
  lock.unlock();
  // Nobody else touches these two once it has settled.
  if (const auto future = std::move(future_))
    complete(*future, std::move(results_), error_, stream_);
}

}  // namespace shoal::pytorch
