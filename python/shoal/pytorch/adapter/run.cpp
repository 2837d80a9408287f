// Runs a process group's operations: blocking, asynchronously, or through the sequencer's queue.
#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>

#include <cstring>

#include "backend.hpp"
#include "completion_pool.hpp"
#include "npu/pending_work.hpp"

namespace shoal::pytorch {
namespace {

// A call with no more than this uses one thread, and takes about as long as its own overhead.
constexpr std::size_t max_small_bytes = std::size_t{16} << 10;

bool is_small(const Call& call) {
  return call.fusion == nullptr &&
         std::max(call.in.count * size_of(call.in.type), call.out.count * size_of(call.out.type)) <=
             max_small_bytes;
}

// An error is left for the wait to report.
bool has_succeeded(const Handle& handle) try { return handle.test(); } catch (const Error&) {
  return false;
}

// Finishes an operation whose calls have ended before the backend's method returns.
void finish_now(const OpInfo& info, const OpRequest& request, const OpTrace& trace) {
  request.finalizer.run();
  if (request.bumps_versions) bump_versions(info.results);
  if (request.finalizer.end_profile) request.finalizer.end_profile();
  trace.end(/*succeeded=*/true);
}

void run_calls(OpRequest& request, const OpContext& context) {
  const Communicators& comms = context.comms;
  if (request.first_step) request.first_step(request, comms.host);
  for (const Call& call : request.calls) {
    if (!comms.gpu) {
      comms.host.run(call);
      continue;
    }
    // In the caller's stream itself, the call could overtake the group's asynchronous calls.
    cuda::Stream stream = native(context.streams->caller);
    interruptible(comms, [&] { comms.gpu->after(stream).run(call).wait(stream); });
  }
}

sequencer::Sequence sequence_of(sequencer::GroupId group, const OpRequest& request) {
  using Kind = sequencer::Sequence::Kind;
  if (request.calls.empty()) return {group};
  const Call& call = request.calls.front();
  if (call.collective == Collective::send) return {group, Kind::sends, call.peer, call.tag};
  if (call.collective == Collective::recv) return {group, Kind::receives, call.peer, call.tag};
  return {group};
}

WorkStates earlier_work(const OpRequest& request, WorkList& pending) {
  return request.follows_earlier ? pending.unfinished() : WorkStates();
}

// An asynchronous operation that must block between its calls, and so runs on a pool thread.
struct ThreadedOp {
  // Unless there is an `error`, the sequencer has reserved the group for it.
  void run(std::exception_ptr error) {
    const bool is_reserved = !error;
    try {
      c10::OptionalStreamGuard current;
      if (context.streams) current.reset_stream(context.streams->caller);
      if (is_reserved) run_calls(request, context);
      if (is_reserved) request.finalizer.run();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    if (is_reserved) sequencer::release(state->sequence().group);
    state->start_queued({}, {}, error, /*repacks=*/false);
  }

  OpRequest request;
  OpContext context;
  StatePointer state;
};

}  // namespace

WorkPointer Backend::run(const OpInfo& info, Lowering lower) {
  OpTrace trace;
  try {
    return run_traced(info, lower, trace);
  } catch (const std::exception&) {
    trace.end(/*succeeded=*/false);
    run_abort_hooks_if_failed();
    throw;
  }
}

bool Backend::try_run_alone(Call call) try {
  if (!sequencer::is_idle() || pending_collectives_->may_have_any() || at::hasCallbacks())
    return false;
  with_torch_errors([&] {
    const Communicator group = communicator();
    current_timeout();
    sequencer::note_call(/*is_p2p=*/false);
    call.tag = collective_tag;
    if (!is_small(call)) group.set_thread_limit(at::get_num_threads());
    ++collectives_;
    group.run(call);
  });
  return true;
} catch (const std::exception&) {
  run_abort_hooks_if_failed();
  throw;
}

WorkPointer Backend::run_traced(const OpInfo& info, Lowering lower, OpTrace& trace) {
  return with_torch_errors([&]() -> WorkPointer {
    auto work = c10::make_intrusive<WorkShoal>(info.type, info.title, info.inputs, info.results);
    OpContext context{{communicator()}};
    const Milliseconds usual = current_timeout();
    if (info.timeout.count() > 0 && info.timeout < usual)
      context.own_timeout = {info.timeout, usual};
    const bool blocks = !info.is_async && !context.own_timeout;
    const bool is_p2p = c10d::isP2POp(info.type);
    const at::TensorList tensors = info.inputs.empty() ? info.results : info.inputs;
    const bool may_queue = !sequencer::is_idle();
    const StartMode if_async = may_queue ? StartMode::queued : StartMode::async;
    OpRequest request(info.title + std::strlen("shoal:"), blocks ? StartMode::blocking : if_async);
    request.finalizer.end_profile = work->take_end_of_profile();
    admit(request.name, info.inputs, info.results);
    auto ordered_lock = may_queue && blocks ? lock_group(request.name, info.timeout) : nullptr;
    const bool is_on_host = !tensors.empty() && is_host_memory(tensors.front());
    // It follows these anyway. If a tensor goes through a copy, that must have their results.
    if (blocks && !is_p2p && is_on_host) {
      const auto longer_timeout = long_waits_->allow(context.comms, info.timeout);
      for (const auto& state : pending_collectives_->unfinished()) state->wait_leaving_callbacks();
    }
    if (is_on_host) {
      request.buffers().set_host_device(tensors.front().device());
    } else if (!tensors.empty()) {
      const c10::Device device = tensors.front().device();
      context.streams = accelerator_.prepare(request.name, device, context.comms, timeout_);
      request.buffers().set_device(device, context.comms.gpu.has_value());
    }
    lower(request);

    sequencer::note_call(is_p2p);
    if (!is_p2p) {
      for (Call& call : request.calls) call.tag ^= collective_tag;
    }
    const bool is_one_small_call = request.calls.size() == 1 && is_small(request.calls.front());
    if (!is_one_small_call) context.comms.host.set_thread_limit(at::get_num_threads());
    const std::uint64_t sequence = is_p2p ? collectives_.load() : ++collectives_;
    if (!info.is_direct) {
      const bool has_own = context.own_timeout || (blocks && info.timeout > usual);
      const Milliseconds timeout = has_own ? info.timeout : usual;
      trace = start_trace(info, request, context, sequence, timeout);
      work->set_sequence_number(sequence);
      work->set_timeout(timeout);
      work->set_stopwatch(trace.stopwatch);
    }

    if (blocks) {
      const auto longer_timeout = long_waits_->allow(context.comms, info.timeout);
      const WorkStates earlier = earlier_work(request, *pending_collectives_);
      run_calls(request, context);
      ordered_lock.reset();
      for (const auto& state : earlier) state->wait();
      finish_now(info, request, trace);
      if (context.streams) work->attach(context.streams->caller);
      return work;
    }
    // On the last rank to make it, a small collective ends at once, and then needs no `WorkState`.
    // A result that goes through a copy must wait, or an earlier call's copy could overwrite it.
    if (is_one_small_call && request.mode == StartMode::async && !is_p2p &&
        !request.follows_earlier && !context.streams && !context.own_timeout &&
        !request.buffers().has_output_copies()) {
      request.started = context.comms.host.async().run(request.calls.front());
      if (has_succeeded(*request.started)) {
        finish_now(info, request, trace);
        return work;
      }
    }
    leave_pending(*work, info, request, context, trace);
    return work;
  });
}

void Backend::leave_pending(WorkShoal& work, const OpInfo& info, OpRequest& request,
                            const OpContext& context, const OpTrace& trace) {
  Finalizer& finalizer = request.finalizer;
  const bool is_profiled = finalizer.end_profile != nullptr;
  if (request.bumps_versions)
    finalizer.overwritten.append(info.results.begin(), info.results.end());
  finalizer.trace = trace;
  finalizer.abort_hooks = abort_hooks_;
  const auto state =
      request.first_step ? start_on_thread(request, context) : start_async(request, context);
  work.attach(state);
  npu::add_pending_work(state, info.inputs, info.results);
  if (!context.own_timeout) work.allow_longer_waits(long_waits_);
  if (trace.stopwatch) state->when_ended([stopwatch = trace.stopwatch] { stopwatch->stop(); });
  // Otherwise the profiler's event would last until somebody waited.
  if (is_profiled) state->finish_in_background();
  const std::lock_guard lock(mutex_);
  if (coalescing_) coalescing_->push_back(state);
}

std::unique_ptr<sequencer::OrderedLock> Backend::lock_group(const char* call,
                                                            Milliseconds timeout) {
  auto ordered_lock = std::make_unique<sequencer::OrderedLock>(call, id_, all_comms(),
                                                               std::max(timeout, timeout_.load()));
  ordered_lock->wait_until(Clock::time_point::max());
  return ordered_lock;
}

StatePointer Backend::start_async(OpRequest& request, const OpContext& context) {
  const sequencer::Sequence sequence = sequence_of(id_, request);
  const auto& pending = sequence.is_p2p() ? pending_p2p_ : pending_collectives_;
  auto state = std::make_shared<WorkState>(std::move(request.finalizer), sequence, context);
  if (request.mode == StartMode::async) {
    request.started ? state->adopt(std::move(*request.started))
                    : state->start(request.calls, earlier_work(request, *pending));
    pending->add(state);
    return state;
  }
  // The engine checks the peer only when the call starts.
  if (sequence.is_p2p() && (sequence.peer >= size_ || sequence.peer < any_source)) {
    refuse(request.name, "the peer is rank ", sequence.peer, ", but the ranks are 0 to ",
           size_ - 1);
  }
  state->defer_start(timeout_);
  const auto queued = std::make_shared<OpRequest>(std::move(request));
  const auto start = [state, queued, pending](const std::exception_ptr& error, bool has_queued) {
    state->start_queued(queued->calls, earlier_work(*queued, *pending), error, has_queued);
    pending->add(state);
    return false;
  };
  sequencer::submit({queued->name, sequence, context.comms, timeout_, start});
  return state;
}

StatePointer Backend::start_on_thread(OpRequest& request, const OpContext& context) {
  const char* const name = request.name;
  Finalizer profile(name, StartMode::async);
  profile.end_profile = std::exchange(request.finalizer.end_profile, nullptr);
  profile.trace = request.finalizer.trace;
  profile.abort_hooks = request.finalizer.abort_hooks;
  // The results are new tensors, which PyTorch's allocator must assign to the caller's stream.
  OpContext on_caller = context;
  if (on_caller.streams) on_caller.streams->side = on_caller.streams->caller;
  auto state = std::make_shared<WorkState>(std::move(profile), sequencer::Sequence{id_}, on_caller);
  state->defer_start(timeout_);
  const auto op = std::make_shared<ThreadedOp>(ThreadedOp{std::move(request), context, state});
  const auto start = [op, pending = pending_collectives_](const auto& error, bool /*has_queued*/) {
    pending->add(op->state);
    // The tensors move to the pool too, since releasing them may take the GIL.
    auto moved = std::make_shared<ThreadedOp>(std::move(*op));
    completion_pool::post([moved = std::move(moved), error] { moved->run(error); });
    return !error;
  };
  sequencer::submit({name, {id_}, context.comms, timeout_, start});
  return state;
}

void Backend::startCoalescing() {
  const std::lock_guard lock(mutex_);
  coalescing_.emplace();
}

WorkPointer Backend::endCoalescing() {
  std::unique_lock lock(mutex_);
  WorkStates states = std::exchange(coalescing_, std::nullopt).value_or(WorkStates());
  lock.unlock();
  auto work = c10::make_intrusive<WorkShoal>(c10d::OpType::COALESCED, "shoal:coalesced",
                                             at::TensorList(), at::TensorList());
  if (const auto end_profile = work->take_end_of_profile()) end_profile();
  work->set_timeout(timeout_);
  work->attach(std::make_shared<WorkState>(std::move(states)));
  return work;
}

}  // namespace shoal::pytorch
