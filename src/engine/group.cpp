// Submits calls and moves them on. What ends them early is in the group's other two sources.
#include "engine/group.hpp"

#include <memory_resource>

#include "engine/callbacks.hpp"
#include "engine/reservation.hpp"
#include "engine/turn.hpp"

namespace shoal::detail {

Group::Group(std::shared_ptr<Context> context, std::uint64_t id, std::span<const int> members,
             int rank, std::string_view name, const Settings& settings)
    : context_(std::move(context)),
      id_(id),
      planner_(context_->planner(members, rank, settings)),
      mailbox_(context_->station, context_->exchange(), settings.first_network, id, members, rank,
               name),
      operation_(mailbox_, *context_, planner_, settings.reproducible),
      // Members who list each other in different orders then disagree in every message.
      mark_(static_cast<std::uint32_t>(mailbox_.post().order)),
      watch_(mailbox_, operation_, settings.timeout) {}

inline void Group::begin(const Call& call, const Shape& shape) {
  const Plan& plan = planner_.plan_for(shape.signature, shape.bytes);
  // Ranks must agree on a collective's tag too, which tells apart calls of one type and count.
  const std::uint32_t mark = mark_ + static_cast<std::uint32_t>(call.tag);
  const Signature signature = shape.signature.marked(mark, plan.algorithm);
  mark_ = signature.next_mark();
  context_->teardown.note_call();
  mailbox_.post().history.start(++started_, signature);
  operation_.start(call, shape, plan, signature);
}

// Most blocking collectives find the group idle and never stall. They need no place in its queue.
void Group::run(const Call& call) {
  const Shape shape = shape_of(call, mailbox_.rank(), mailbox_.size());
  const InLibrary in_library;
  check_may_block(in_library.thread());
  token_.take();
  last_submitter_ = std::this_thread::get_id();
  if (listed_ || !collectives_.empty() || error_ || is_transfer(call.collective))
    return queue(call, shape, Arrival::fresh);
  Patience patience(context_->progress.first_allowance(), mailbox_, token_,
                    context_->progress.courtesy());
  bool completed = false;
  std::exception_ptr thrown;
  try {
    begin(call, shape);
    completed = operation_.advance(patience);
  } catch (...) {
    thrown = std::current_exception();
  }
  if (!completed) return queue(call, shape, Arrival::started, thrown);
  mailbox_.post().history.finish(started_);
  mailbox_.wake_peers();
  token_.release();
}

// Out of line, so that the path above needs no room for these.
[[gnu::noinline]] void Group::queue(const Call& call, const Shape& shape, Arrival arrival,
                                    const std::exception_ptr& thrown) {
  Request request{&call, shape};
  Task task({&request, 1});
  complete(task, arrival, thrown);
}

// With the token, which it releases.
void Group::complete(Task& task, Arrival arrival, const std::exception_ptr& thrown) {
  const BlockedCaller caller(*this);
  const std::span<Request> requests = task.requests();
  {
    Turn turn(*this, Turn::Taken());
    turn.submitted = true;
    if (arrival == Arrival::fresh) {
      submit(requests, context_->progress.first_allowance(), turn.endings);
    } else {
      collectives_.push(requests.front());
      if (thrown) fail(thrown, turn.endings);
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
    requests.push_back({&call, shape_of(call, mailbox_.rank(), mailbox_.size())});
  }
  Task task(requests);
  const InLibrary in_library;
  check_may_block();
  token_.take();
  complete(task, Arrival::fresh);
}

void Group::start(const std::shared_ptr<AsyncTask>& task) {
  if (task->requests().empty()) return;
  Turn turn(*this);
  turn.submitted = turn.leaves_to_helper = true;
  last_submitter_ = std::this_thread::get_id();
  AsyncTask::keep_until_ended(task);
  submit(task->requests(), no_waiting, turn.endings);
}

// `place`, unless `cause` is queued behind that: a placeholder there would keep it from starting.
Request* Group::place_after(const Request& cause, Request& place) {
  for (const Request* each = &place; each != nullptr; each = RequestList::before(*each)) {
    if (each == &cause) return &place;
  }
  Request* next = &place;
  while (next != nullptr && next != &cause) next = RequestList::after(*next);
  if (next == nullptr) return &place;
  do {
    next = RequestList::after(*next);
  } while (next != nullptr && (next->call == nullptr || next->task == cause.task));
  return next;
}

void Group::hold(Request& request, const Request* cause) {
  const InLibrary in_library;
  token_.take();
  if (!error_) {
    request.is_held = true;
    Request* const place = Reservation::place_in(*this);
    collectives_.push(request, place && cause ? place_after(*cause, *place) : place);
    if (request.call == nullptr) ++placeholders_;
  }
  token_.release();
}

// It starts nothing itself, or each callback of a long queue would run inside the one before.
void Group::release(Request& placeholder) {
  Turn turn(*this);
  if (!placeholder.is_held) return;
  remove_placeholder(placeholder);
  turn.submitted = turn.leaves_to_helper = true;
}

void Group::remove_placeholder(Request& placeholder) {
  collectives_.remove(placeholder).is_held = false;
  --placeholders_;
}

inline void Group::submit(std::span<Request> requests, Allowance allowance, Endings& endings) {
  for (Request& request : requests) {
    if (error_) {
      endings.fail(request, error_);
    } else if (is_transfer(request.call->collective)) {
      submit_transfer(request, endings);
    } else if (!std::exchange(request.is_held, false)) {
      collectives_.push(request, collectives_.empty() ? nullptr : Reservation::place_in(*this));
    }
  }
  advance(allowance, endings);
}

void Group::submit_transfer(Request& request, Endings& endings) try {
  context_->teardown.note_call();
  if (!transfers_) transfers_ = std::make_unique<Transfers>(mailbox_, context_->kernels);
  transfers_->add(request, endings);
} catch (...) {
  const bool was_added = transfers_ != nullptr;
  fail(std::current_exception(), endings);
  if (!was_added) endings.fail(request, error_);
}

bool Group::try_advance(Allowance allowance) {
  if (token_.is_contended() || !token_.try_take()) {
    // The holder may need this core.
    if (!context_->progress.courtesy().yield()) {
      const NoCancellation no_cancellation;
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    return true;
  }
  Turn turn(*this, Turn::Taken());
  const std::uint64_t before = steps();
  advance(allowance, turn.endings);
  return steps() != before || turn.endings.any();
}

inline void Group::advance(Allowance allowance, Endings& endings) {
  // Waiting for one kind of call would hold up the other.
  if (current_collective() != nullptr && has_transfers()) allowance.polls = allowance.yields = 0;
  Patience patience(allowance, mailbox_, token_, context_->progress.courtesy());
  try {
    advance_collectives(patience, endings);
    while (has_transfers()) {
      if (transfers_->advance(endings)) {
        patience.moved();
        if (endings.any() || !patience.allows_another_pass()) break;
      } else if (endings.any() || !patience.wait()) {
        break;
      }
    }
  } catch (...) {
    fail(std::current_exception(), endings);
  }
}

inline void Group::advance_collectives(Patience& patience, Endings& endings) {
  while (const Request* request = current_collective()) {
    if (!mailbox_.post().history.in_call()) begin(*request->call, request->shape);
    if (!operation_.advance(patience)) return;
    mailbox_.post().history.finish(started_);
    endings.end(collectives_.pop());
    if (current_collective() == nullptr) return;
    // Somebody may be waiting for the call that has just ended.
    patience.stop_waiting();
    if (!patience.allows_another_pass()) return;
  }
}

}  // namespace shoal::detail
