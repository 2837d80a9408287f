// Submits and advances a group's calls. For what ends them early, see group_failures.cpp and
// group_teardown.cpp.
#include "engine/group.hpp"

#include <memory_resource>
#include <thread>

#include "engine/progress/callbacks.hpp"
#include "engine/progress/progress_guard.hpp"
#include "engine/progress/reservation.hpp"

namespace shoal::detail {

Group::Group(std::shared_ptr<Context> context, std::uint64_t id, std::span<const int> members,
             int rank, std::string_view name, const Settings& settings)
    : context_(std::move(context)),
      id_(id),
      planner_(context_->planner(members, rank, settings)),
      transport_(context_->allocator, context_->net(), settings.first_network, id, members, rank,
                 name),
      runner_(transport_, *context_, planner_, settings.preference.reproducible),
      // If members list each other in different orders, every signature then differs.
      sequence_hash_(static_cast<std::uint32_t>(transport_.control_block().order)),
      hang_detector_(transport_, runner_, settings.timeout) {
  const bool logs = settings.logs(LogLevel::debug);
  if (!logs && !context_->trace_file) return;
  tracer_ = std::make_unique<CallTracer>(
      context_->trace_file.get(), logs,
      CallTracer::GroupInfo{id, name, members, rank, planner_.spans_hosts()});
}

// Logs the start of a collective, and returns the signature of its messages.
[[gnu::always_inline]] inline Signature Group::record(const Call& call, const CheckedCall& checked,
                                                      int algorithm) {
  // In place of a tag, a collective's messages carry a hash of all calls so far and of their tags.
  const std::uint32_t hash = sequence_hash_ + static_cast<std::uint32_t>(call.tag);
  const Signature signature = checked.signature.with_tag(hash, algorithm);
  sequence_hash_ = signature.next_sequence_hash();
  context_->teardown.note_call();
  ControlBlock& block = transport_.control_block();
  block.wait_log.start(++started_, call.collective);
  block.call_log.start(started_, signature);
  add_to(block.bytes,
         checked.is_uneven ? std::max(checked.in_bytes, checked.out_bytes) : checked.bytes);
  return signature;
}

[[gnu::always_inline]] inline Signature Group::begin(const Call& call, const CheckedCall& checked) {
  if (call.fusion != nullptr && call.collective == Collective::all_to_all_v) [[unlikely]] {
    const Signature signature = record(call, checked, runner_.routed_algorithm());
    add_to(transport_.control_block().bytes, call.in.count * size_of(call.in.type));
    runner_.start_routed(call, signature, started_);
    return signature;
  }
  const Plan& plan = call.quantization == Quantization::none
                         ? planner_.plan_for(checked.signature, checked.bytes)
                         : planner_.quantized_plan_for(checked.signature, checked.bytes);
  const Signature signature = record(call, checked, plan.algorithm);
  runner_.start(call, checked, plan, signature);
  return signature;
}

// The fast path: most blocking collectives find the group idle and never stall, and so need no
// `Request`, `Task` or place in the queue. A traced call always takes the queue.
void Group::run(const Call& call) {
  const CheckedCall checked = check_call(call, transport_.rank(), transport_.size());
  const InLibrary in_library;
  check_may_block(in_library.thread());
  lock_.take();
  last_submitter_ = &in_library.thread();
  if (in_progress_list_ || !collectives_.empty() || error_ || tracer_ ||
      is_point_to_point(call.collective))
    return queue(call, checked, Stage::unsubmitted);
  Backoff backoff(context_->progress.first_budget(), transport_, lock_,
                  context_->progress.yield_policy());
  bool completed = false;
  std::exception_ptr thrown;
  try {
    begin(call, checked);
    completed = runner_.advance(backoff);
  } catch (...) {
    thrown = std::current_exception();
  }
  if (!completed) return queue(call, checked, Stage::started, thrown);
  transport_.control_block().call_log.finish(started_);
  transport_.wake_peers();
  lock_.release();
}

// Out of line, so that the fast path's stack frame has no request or task.
[[gnu::noinline]] void Group::queue(const Call& call, const CheckedCall& checked, Stage stage,
                                    const std::exception_ptr& thrown) {
  Request request{&call, checked};
  Task task({&request, 1});
  complete(task, stage, thrown);
}

// The caller holds the lock. This releases it, and waits for the task.
void Group::complete(Task& task, Stage stage, const std::exception_ptr& thrown) {
  const BlockedCaller caller(*this);
  const std::span<Request> requests = task.requests();
  {
    ProgressGuard guard(*this, /*is_locked=*/true);
    guard.submitted = true;
    if (stage == Stage::unsubmitted) {
      submit(requests, context_->progress.first_budget(), guard.completions);
    } else {
      collectives_.push(requests.front());
      if (thrown) fail(thrown, guard.completions);
    }
  }
  context_->progress.wait(*this, task);
  task.throw_if_failed();
}

void Group::run(std::span<const Call> batch) {
  if (batch.empty()) return;
  // On the stack for all but large batches: a repeated call does not allocate.
  std::array<std::byte, 64 * sizeof(Request)> room;
  std::pmr::monotonic_buffer_resource pool(room.data(), room.size());
  std::pmr::vector<Request> requests(&pool);
  requests.reserve(batch.size());
  for (const Call& call : batch) {
    requests.push_back({&call, check_call(call, transport_.rank(), transport_.size())});
  }
  Task task(requests);
  const InLibrary in_library;
  check_may_block();
  lock_.take();
  complete(task, Stage::unsubmitted);
}

void Group::start(const std::shared_ptr<AsyncTask>& task) {
  if (task->requests().empty()) return;
  ProgressGuard guard(*this);
  guard.submitted = guard.caller_returns = true;
  last_submitter_ = &this_thread_state;
  AsyncTask::keep_until_ended(task);
  submit(task->requests(), no_waiting, guard.completions);
}

inline void Group::submit(std::span<Request> requests, ProgressBudget budget,
                          CompletionList& completions) {
  for (Request& request : requests) {
    if (tracer_) [[unlikely]]
      tracer_->on_submit(request);
    if (error_) {
      completions.fail(request, error_);
    } else if (is_point_to_point(request.call->collective)) {
      submit_transfer(request, completions);
    } else if (!std::exchange(request.is_held, false)) {
      collectives_.push(request, collectives_.empty() ? nullptr : Reservation::place_in(*this));
    }
  }
  advance(budget, completions);
}

void Group::submit_transfer(Request& request, CompletionList& completions) try {
  context_->teardown.note_call();
  if (!p2p_) p2p_ = std::make_unique<PointToPoint>(transport_, context_->kernels);
  p2p_->add(request, completions);
} catch (...) {
  const bool was_added = p2p_ != nullptr;
  fail(std::current_exception(), completions);
  if (!was_added) completions.fail(request, error_);
}

bool Group::try_advance(ProgressBudget budget, std::optional<Clock::time_point> now) {
  if (lock_.is_contended() || !lock_.try_take()) {
    // The lock's holder may need this core.
    if (!context_->progress.yield_policy().yield()) {
      const NoCancellation no_cancellation;
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    return true;
  }
  ProgressGuard guard(*this, /*is_locked=*/true);
  const std::uint64_t before = steps();
  const bool is_timed = now && busy();
  if (is_timed)
    transport_.wait_timer().before_poll(transport_.control_block(), *now, timed_steps());
  advance(budget, guard.completions);
  if (is_timed) publish_wait();
  return steps() != before || guard.completions.any();
}

int Group::awaited_peer() const {
  const auto transfer = p2p_->first_awaited();
  return transfer ? transfer->peer : no_peer;
}

// A send or receive counts as a wait only while a thread waits for it: it may stay open for ever.
void Group::publish_wait() {
  ControlBlock& block = transport_.control_block();
  const auto transfer = has_requests() ? p2p_->first_awaited() : std::nullopt;
  int peer = transfer ? transfer->peer : no_peer;
  block.awaited_transfer.set(transfer ? transfer->signature : Signature{}, peer);
  if (block.call_log.in_call() && !error_) peer = runner_.waits_for();
  transport_.wait_timer().after_poll(block, timed_steps(), peer);
}

inline void Group::advance(ProgressBudget budget, CompletionList& completions) {
  // Spinning for a collective would hold up the sends and receives, and the reverse.
  if (current_collective() != nullptr && has_transfers()) budget.polls = budget.yields = 0;
  Backoff backoff(budget, transport_, lock_, context_->progress.yield_policy());
  try {
    advance_collectives(backoff, completions);
    while (has_transfers()) {
      if (p2p_->advance(completions)) {
        backoff.note_progress();
        if (completions.any() || !backoff.allows_another_pass()) break;
      } else if (completions.any() ||
                 !backoff.wait(backoff.may_yield() ? awaited_peer() : no_peer)) {
        break;
      }
    }
  } catch (...) {
    fail(std::current_exception(), completions);
  }
}

inline void Group::advance_collectives(Backoff& backoff, CompletionList& completions) {
  while (Request* request = current_collective()) {
    if (!transport_.control_block().call_log.in_call()) {
      const Signature signature = begin(*request->call, request->checked);
      if (tracer_) [[unlikely]]
        tracer_->on_begin(*request, started_, signature);
    }
    if (!runner_.advance(backoff)) return;
    transport_.control_block().call_log.finish(started_);
    completions.end(collectives_.pop());
    if (current_collective() == nullptr) return;
    // Release the lock soon: a thread may be waiting for the call that has just ended.
    backoff.stop_waiting();
    if (!backoff.allows_another_pass()) return;
  }
}

}  // namespace shoal::detail
