#include "work_state.hpp"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "completion_pool.hpp"
#include "errors.hpp"

namespace shoal::pytorch {
namespace {

thread_local bool leaves_callbacks = false;

bool is_timeout(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    return error.code() == ErrorCode::timeout;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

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

std::function<void()> countdown_to(std::size_t count, std::function<void()> callback) {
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

void bump_versions(at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
}

void Finalizer::run() const {
  buffers.copy_out();
  if (last_step) last_step();
  bump_versions(overwritten);
}

bool WorkState::PendingCall::ends_by(Clock::time_point deadline,
                                     std::exception_ptr& failure) const {
  try {
    if (!work && deadline == Clock::time_point::max()) {
      handle.wait();
      return true;
    }
    const bool polls = deadline == Clock::time_point::min();
    const Clock::duration limit = polls ? Clock::duration() : deadline - Clock::now();
    if (work) return work->wait_for(waiting_stream, limit);
    return polls ? handle.test() : handle.wait_for(limit);
  } catch (const Error&) {
    if (!failure) failure = std::current_exception();
    return true;
  }
}

WorkState::WorkState(Finalizer&& finalizer, sequencer::Sequence sequence, const OpContext& context)
    : sequence_(sequence),
      streams_(context.streams),
      own_timeout_(context.own_timeout),
      pending_{context.comms, {}},
      finalizer_(std::move(finalizer)) {
  if (own_timeout_) overdue_at_ = deadline_after(own_timeout_->limit);
  if (!streams_) return;
  stream_ = streams_->side;
  // The tensors are released while that stream may still use them. This holds with host copies
  // too, since the copy to a strided tensor ends with a kernel that nobody waits for.
  finalizer_->buffers.record(streams_->side);
}

WorkState::WorkState(WorkStates parts)
    : parts_(std::move(parts)), finalizer_(Finalizer("coalesced calls", StartMode::async)) {
  for (const auto& part : parts_) {
    const std::optional<Communicators> comms = part->comms();
    if (comms && (!pending_.comms || comms->gpu)) pending_.comms = comms;
    if (part->stream_) stream_ = part->stream_;
  }
}

// This takes no lock: until the operation has started, other threads read only `pending_.comms`.
void WorkState::start(std::span<const Call> calls, WorkStates earlier) {
  const Communicators& comms = *pending_.comms;
  // Otherwise each of many pending barriers would keep all the earlier ones alive.
  std::erase_if(earlier, [](const auto& each) { return each->is_barrier_; });
  pending_.earlier = std::move(earlier);
  is_barrier_ = !calls.empty() && calls.front().collective == Collective::barrier;
  if (!deferred_) {
    is_one_host_call_ =
        calls.size() == 1 && !comms.gpu && !own_timeout_ && pending_.earlier.empty();
  }
  try {
    for (Call call : calls) {
      if (call.collective == Collective::recv) call.source = &source_;
      if (comms.gpu) {
        cuda::Work work = comms.gpu->after(native(streams_->caller)).run(call);
        pending_.calls.push_back({{}, std::move(work), native(streams_->side)});
      } else {
        pending_.calls.push_back({comms.host.async().run(call)});
      }
    }
  } catch (...) {
    // The calls that did start must stop using the buffers.
    if (!pending_.calls.empty()) comms.abort();
    std::exception_ptr aborted;
    for (const PendingCall& call : pending_.calls) call.ends_by(Clock::time_point::max(), aborted);
    throw;
  }
}

void WorkState::adopt(Handle call) {
  pending_.calls.push_back({std::move(call)});
  is_one_host_call_ = true;
}

void WorkState::defer_start(std::chrono::milliseconds timeout) {
  deferred_ = std::make_unique<DeferredStart>();
  deferred_->timeout = timeout;
}

void WorkState::start_queued(std::span<const Call> calls, WorkStates earlier,
                             std::exception_ptr error, bool repacks) {
  try {
    if (!error && repacks) finalizer_->buffers.repack();
    if (!error) start(calls, std::move(earlier));
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  mark_done(deferred_->started, error);
}

std::optional<Communicators> WorkState::comms() {
  const std::lock_guard lock(mutex_);
  return is_finished_ ? std::nullopt : pending_.comms;
}

WorkState::PendingCalls WorkState::copy_pending() {
  const std::lock_guard lock(mutex_);
  return is_finished_ ? PendingCalls() : pending_;
}

// Most operations need none of what `wait_until` copies and checks. The library itself fails the
// group if a signal handler raises.
bool WorkState::host_call_ends_by(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  if (is_finished_) return true;
  const PendingCall call{pending_.calls.front().handle};
  lock.unlock();
  std::exception_ptr failure;
  if (!call.ends_by(deadline, failure)) return false;
  finish(failure);
  return true;
}

bool WorkState::starts_by(Clock::time_point deadline) {
  const Completion& started = deferred_->started;
  const std::optional<Communicators> own = started.done() ? std::nullopt : comms();
  if (!own) return true;
  const auto waits = [&](Clock::time_point limit) {
    return interruptible(*own,
                         [&] { return wait_interruptibly(started, std::min(deadline, limit)); });
  };
  const auto overdue_at = sequence_.is_p2p() ? deadline_after(deferred_->timeout) : overdue_at_;
  if (waits(overdue_at)) return true;
  if (Clock::now() < overdue_at) return false;
  if (sequence_.is_p2p()) {
    fail(ErrorCode::timeout, "the wait for a send or receive: it timed out after ",
         std::chrono::duration<double>(deferred_->timeout).count(),
         " s behind an earlier future's callback, which has not returned. The call goes on.");
  }
  become_overdue();
  return waits(deadline);
}

bool WorkState::wait_until(Clock::time_point deadline) {
  if (is_finished_) return true;
  if (is_one_host_call_) return host_call_ends_by(deadline);
  if (deferred_ && !with_torch_errors([&] { return starts_by(deadline); })) return false;
  const PendingCalls pending = copy_pending();
  std::exception_ptr failure = deferred_ ? deferred_->started.error() : nullptr;
  for (const PendingCall& call : pending.calls) {
    const auto ends_by = [&](Clock::time_point limit) {
      return interruptible(*pending.comms, [&] { return call.ends_by(limit, failure); });
    };
    if (ends_by(std::min(deadline, overdue_at_))) continue;
    if (Clock::now() < overdue_at_) return false;
    become_overdue();
    if (!ends_by(deadline)) return false;
  }
  for (const auto& part : parts_.empty() ? pending.earlier : parts_) {
    if (!part->wait_until(deadline)) return false;
    if (!failure) failure = part->error();
  }
  finish(failure);
  return true;
}

void WorkState::wait_leaving_callbacks() {
  const bool outer = std::exchange(leaves_callbacks, true);
  const auto restore = c10::make_scope_exit([outer] { leaves_callbacks = outer; });
  wait();
}

void WorkState::become_overdue() {
  const std::lock_guard lock(mutex_);
  if (is_finished_) return;
  is_overdue_ = true;
  pending_.comms->set_timeout(own_timeout_->limit);
}

void WorkState::when_ended(const std::function<void()>& callback) {
  if (deferred_ && !deferred_->started.done()) {
    const auto retry = [this, callback](const auto& /*error*/) { when_ended(callback); };
    if (deferred_->started.add_callback(retry)) return;
  }
  const PendingCalls pending = copy_pending();
  const auto count_down = countdown_to(pending.calls.size() + parts_.size() + 1, callback);
  const auto on_end = [count_down](const std::exception_ptr& /*error*/) { count_down(); };
  for (const PendingCall& call : pending.calls) {
    call.work ? call.work->then(on_end) : call.handle.then(on_end);
  }
  for (const auto& part : parts_) part->when_ended(count_down);
  count_down();
}

void WorkState::finish_in_background() {
  if (is_finished_ || finishes_in_background_.exchange(true)) return;
  // The callback empties this, so that Shoal's progress thread never drops the last reference.
  const auto holder = std::make_shared<StatePointer>(shared_from_this());
  when_ended([holder] { completion_pool::post([state = std::move(*holder)] { state->wait(); }); });
}

void WorkState::set_future(c10::intrusive_ptr<Future> future, std::vector<at::Tensor> results) {
  wait_until(completion_pool::is_closed() ? Clock::time_point::max() : Clock::time_point::min());
  std::unique_lock lock(mutex_);
  if (is_finished_) {
    lock.unlock();
    return complete(*future, std::move(results), error_, stream_);
  }
  future_ = std::move(future);
  results_ = std::move(results);
  lock.unlock();
  finish_in_background();
}

void WorkState::abort() {
  if (wait_until(Clock::time_point::min())) return;
  if (const auto own = comms()) own->abort();
  wait();
}

void WorkState::run_abort_hooks() {
  std::unique_lock lock(mutex_);
  if (is_finished_) return;
  const std::shared_ptr<AbortHooks> hooks = finalizer_->abort_hooks;
  const std::optional<Communicators> own = pending_.comms;
  lock.unlock();
  if (hooks) hooks->run_if_failed(*own);
}

void WorkState::finish(const std::exception_ptr& failure) {
  if (failure) run_abort_hooks();
  // Copying the results out waits for a stream, which must not break a CUDA graph capture.
  std::optional<cuda::RelaxedCaptureMode> relaxed;
  if (stream_) relaxed.emplace();
  std::unique_lock lock(mutex_);
  if (is_finished_) return;
  const auto release = c10::make_scope_exit([&] {
    pending_.calls.clear();
    pending_.earlier.clear();
    pending_.comms.reset();
    finalizer_.reset();
  });
  try {
    with_torch_errors([&] {
      if (is_overdue_) pending_.comms->set_timeout(own_timeout_->group_limit);
      if (failure) std::rethrow_exception(failure);
      const c10::OptionalStreamGuard current(stream_);
      finalizer_->run();
      if (stream_) ready_event_.emplace(*stream_);
    });
  } catch (...) {
    error_ = std::current_exception();
    has_timed_out_ =
        (failure && is_timeout(failure)) || std::ranges::any_of(parts_, &WorkState::has_timed_out);
  }
  finalizer_->trace.end(/*succeeded=*/!error_);
  if (finalizer_->end_profile) finalizer_->end_profile();
  is_finished_ = true;
  lock.unlock();
  // No other thread touches `future_` or `results_` once `is_finished_` is set.
  if (!future_) return;
  if (!leaves_callbacks) return complete_future();
  completion_pool::post([self = shared_from_this()] { self->complete_future(); });
}

void WorkState::complete_future() {
  const auto future = std::move(future_);
  complete(*future, std::move(results_), error_, stream_);
}

}  // namespace shoal::pytorch
