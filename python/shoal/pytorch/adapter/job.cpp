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

std::function<void()> after_calls(std::size_t count, std::function<void()> callback) {
  struct Countdown {
    std::function<void()> callback;
    std::atomic<std::size_t> left;
  };
  const auto countdown = std::make_shared<Countdown>();
  countdown->callback = std::move(callback);
  countdown->left = count;
  return [countdown] {
    if (--countdown->left == 0) std::exchange(countdown->callback, nullptr)();
  };
}

void Remainder::finish() const {
  buffers.deliver();
  if (last_step) last_step();
  for (const at::Tensor& tensor : overwritten) {
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
}

bool Job::Pending::ends_by(Clock::time_point deadline, std::exception_ptr& failure) const {
  try {
    const bool polls = deadline == Clock::time_point::min();
    const Clock::duration limit = polls ? Clock::duration() : deadline - Clock::now();
    if (work) return work->wait_for(follower, limit);
    return polls ? handle.test() : handle.wait_for(limit);
  } catch (const Error&) {
    if (!failure) failure = std::current_exception();
    return true;
  }
}

Job::Job(Remainder remainder, sequencer::Sequence sequence, const Carrier& carrier,
         const std::optional<Streams>& streams, std::optional<Hurry> hurry)
    : sequence_(sequence),
      streams_(streams),
      flight_{carrier, {}},
      remainder_(std::move(remainder)) {
  if (hurry) {
    hurry_ = *hurry;
    expiry_ = deadline_in(hurry->own);
  }
  if (streams) {
    stream_ = streams->aside;
    // The job lets go of its tensors while that stream may still use them. That holds through the
    // host too, where the copy to a strided tensor ends with a kernel that nobody waits for.
    remainder_->buffers.record(streams->aside);
  }
}

Job::Job(Jobs parts)
    : is_joining_(true), parts_(std::move(parts)), remainder_(Remainder("coalesced calls")) {
  for (const auto& part : parts_) {
    const std::optional<Carrier> carrier = part->carrier();
    if (carrier && (!flight_.carrier || carrier->gpu)) flight_.carrier = carrier;
    if (part->stream_) stream_ = part->stream_;
  }
}

// Nothing settles the job before it has started, so only `carrier` reads its flight meanwhile.
void Job::start(std::span<const Call> calls, Jobs earlier) {
  const Carrier& carrier = *flight_.carrier;
  // Otherwise each of many open barriers would hold all those before it.
  std::erase_if(earlier, [](const auto& each) { return each->is_barrier_; });
  flight_.earlier = std::move(earlier);
  is_barrier_ = !calls.empty() && calls.front().collective == Collective::barrier;
  try {
    for (Call call : calls) {
      if (call.collective == Collective::recv) call.source = &source_;
      flight_.calls.push_back(carrier.gpu
                                  ? Pending{{},
                                            carrier.gpu->after(native(streams_->caller)).run(call),
                                            native(streams_->aside)}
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

void Job::enqueue(std::chrono::milliseconds timeout) {
  queued_ = std::make_unique<Queued>();
  queued_->timeout = timeout;
}

void Job::start_queued(std::span<const Call> calls, Jobs earlier, std::exception_ptr error,
                       bool repacks) {
  try {
    if (!error && repacks) remainder_->buffers.repack();
    if (!error) start(calls, std::move(earlier));
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  std::unique_lock lock(mutex_);
  queued_->error = error;
  const auto callbacks = std::exchange(queued_->callbacks, {});
  queued_->has_started.set();
  lock.unlock();
  for (const auto& callback : callbacks) when_ended(callback);
}

std::optional<Carrier> Job::carrier() {
  const std::lock_guard lock(mutex_);
  return flight_.carrier;
}

Job::Flight Job::flight() {
  const std::lock_guard lock(mutex_);
  return flight_;
}

bool Job::starts_by(Clock::time_point deadline) {
  Event& started = queued_->has_started;
  const std::optional<Carrier> own = started.is_set() ? std::nullopt : carrier();
  if (!own) return true;
  const auto waits = [&](Clock::time_point limit) {
    return interrupting(*own, [&] { return started.wait_until(std::min(deadline, limit)); });
  };
  const auto expiry = sequence_.is_transfer() ? deadline_in(queued_->timeout) : expiry_;
  if (waits(expiry)) return true;
  if (Clock::now() < expiry) return false;
  if (sequence_.is_transfer()) {
    fail(ErrorCode::timeout, "the wait for a send or receive: it timed out after ",
         std::chrono::duration<double>(queued_->timeout).count(),
         " s behind an earlier future's callback, which has not returned. The call goes on.");
  }
  become_overdue();
  return waits(deadline);
}

bool Job::wait_until(Clock::time_point deadline) {
  if (is_settled_) return true;
  if (queued_ && !translating([&] { return starts_by(deadline); })) return false;
  const Flight flying = flight();
  std::exception_ptr failure = queued_ ? queued_->error : nullptr;
  for (const Pending& call : flying.calls) {
    const auto ends_by = [&](Clock::time_point limit) {
      return interrupting(*flying.carrier, [&] { return call.ends_by(limit, failure); });
    };
    if (ends_by(std::min(deadline, expiry_))) continue;
    if (Clock::now() < expiry_) return false;
    become_overdue();
    if (!ends_by(deadline)) return false;
  }
  for (const auto& part : is_joining_ ? parts_ : flying.earlier) {
    if (!part->wait_until(deadline)) return false;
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

void Job::when_ended(const std::function<void()>& callback) {
  std::unique_lock lock(mutex_);
  if (queued_ && !queued_->has_started.is_set()) return queued_->callbacks.push_back(callback);
  const Flight flying = flight_;
  lock.unlock();
  const auto count_down = after_calls(flying.calls.size() + parts_.size() + 1, callback);
  const auto on_end = [count_down](const std::exception_ptr& /*error*/) { count_down(); };
  for (const Pending& call : flying.calls) {
    call.work ? call.work->then(on_end) : call.handle.then(on_end);
  }
  for (const auto& part : parts_) part->when_ended(count_down);
  count_down();
}

void Job::watch() {
  if (is_settled_ || is_watched_.exchange(true)) return;
  // Emptied by the callback, so that Shoal's thread is never the one to destroy the job.
  const auto holder = std::make_shared<std::shared_ptr<Job>>(shared_from_this());
  when_ended([holder] { completers::post([job = std::move(*holder)] { job->wait(); }); });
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
  if (const auto own = carrier()) own->abort();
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
