#include "job.hpp"

#include "completers.hpp"
#include "errors.hpp"

namespace shoal::pytorch {
namespace {

// Whether the call has ended by `deadline`. Keeps the first error in `failure`.
bool ends_by(const Handle& handle, Clock::time_point deadline, std::exception_ptr& failure) {
  try {
    if (deadline == Clock::time_point::min()) return handle.test();
    return handle.wait_for(deadline - Clock::now());
  } catch (...) {
    if (!failure) failure = std::current_exception();
    return true;
  }
}

}  // namespace

void complete(Future& future, std::vector<at::Tensor> results, const std::exception_ptr& error) {
  if (error) return future.setError(error);
  future.markCompleted(c10::IValue(std::move(results)));
}

Clock::time_point deadline_in(std::chrono::milliseconds limit) {
  return limit > std::chrono::years(100) ? Clock::time_point::max() : Clock::now() + limit;
}

void Remainder::finish() const {
  buffers.deliver();
  if (last_step) last_step();
}

void Job::start(const Communicator& communicator, std::span<const Call> calls,
                std::optional<Hurry> hurry) {
  if (hurry) {
    hurry_ = *hurry;
    expiry_ = deadline_in(hurry->own);
  }
  flight_.communicator = communicator;
  const AsyncCalls async = communicator.async();
  try {
    for (Call call : calls) {
      if (call.collective == Collective::recv) call.source = &source_;
      flight_.handles.push_back(async.run(call));
    }
  } catch (...) {
    // The earlier calls must let go of the buffers.
    if (!flight_.handles.empty()) communicator.abort();
    throw;
  }
}

std::shared_ptr<Job> Job::joining(Jobs parts) {
  Flight all;
  for (const auto& part : parts) {
    const Flight flight = part->flight();
    if (flight.communicator) all.communicator = flight.communicator;
    all.handles.append(flight.handles.begin(), flight.handles.end());
  }
  auto job = std::make_shared<Job>(Remainder("coalesced calls"), std::move(parts));
  job->flight_ = std::move(all);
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
  for (const Handle& handle : flying.handles) {
    if (ends_by(handle, std::min(deadline, expiry_), failure)) continue;
    if (Clock::now() < expiry_) return false;
    become_overdue();
    if (!ends_by(handle, deadline, failure)) return false;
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
  flight_.communicator->set_timeout(hurry_.own);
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
  watch->left = flying.handles.size() + 1;
  const auto count_down = [watch](const std::exception_ptr& /*error*/) {
    if (--watch->left == 0) completers::post([job = std::move(watch->job)] { job->wait(); });
  };
  for (const Handle& handle : flying.handles) handle.then(count_down);
  count_down(nullptr);
}

void Job::promise(c10::intrusive_ptr<Future> future, std::vector<at::Tensor> results) {
  wait_until(completers::are_closed() ? Clock::time_point::max() : Clock::time_point::min());
  std::unique_lock lock(mutex_);
  if (is_settled_) {
    lock.unlock();
    return complete(*future, std::move(results), error_);
  }
  future_ = std::move(future);
  results_ = std::move(results);
  lock.unlock();
  watch();
}

void Job::abort() {
  if (wait_until(Clock::time_point::min())) return;
  if (const auto communicator = flight().communicator) communicator->abort();
  wait();
}

void Job::settle(const std::exception_ptr& failure) {
  std::unique_lock lock(mutex_);
  if (is_settled_) return;
  const auto remainder = std::exchange(remainder_, std::nullopt);
  const Flight landed = std::exchange(flight_, {});
  try {
    if (is_overdue_) landed.communicator->set_timeout(hurry_.usual);
    if (failure) std::rethrow_exception(failure);
    remainder->finish();
  } catch (...) {
    error_ = translated(std::current_exception());
  }
  if (remainder->end_profile) remainder->end_profile();
  is_settled_ = true;
  lock.unlock();
  // Nobody else touches these two once it has settled.
  if (const auto future = std::move(future_)) complete(*future, std::move(results_), error_);
}

}  // namespace shoal::pytorch
