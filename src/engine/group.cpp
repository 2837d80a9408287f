#include "engine/group.hpp"

#include <fmt/core.h>

#include <memory_resource>

#include "engine/callbacks.hpp"

namespace shoal::detail {
namespace {

// Enough to send a small call on its way. The rest is for whoever waits, or for the helper.
constexpr Allowance no_waiting{0, 0, 2, false};

}  // namespace

// Holds the token. On release it tells everybody concerned what happened meanwhile.
class Group::Turn {
 public:
  struct Taken {};
  explicit Turn(Group& group) : group_(group) {
    group.token_.take();
    was_listed_ = group.listed_;
  }
  Turn(Group& group, Taken /*already*/) : group_(group), was_listed_(group.listed_) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  ~Turn() {
    Progress& progress = group_.context_->progress;
    group_.mailbox_.wake_peers();
    if (!was_listed_ && group_.busy()) group_.enlist(endings);
    const bool listed = group_.listed_ = group_.busy();
    if (was_listed_ && !listed) progress.remove(group_);
    group_.token_.release();
    // A call that began and ended in this turn concerns no other thread.
    if (was_listed_ ? endings.any() || submitted : listed) progress.wake_drivers();
    // Last, since a callback may destroy the group.
    endings.run_callbacks();
  }

  Endings endings;
  bool submitted = false;

 private:
  Group& group_;
  bool was_listed_;
};

Group::Group(std::shared_ptr<Context> context, std::uint64_t id, std::span<const int> members,
             int rank, std::string_view name, const Settings& settings)
    : context_(std::move(context)),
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
  mailbox_.post().history.start(++started_, signature);
  operation_.start(call, shape, plan, signature);
}

// Most blocking collectives find the group idle and never stall. They need no place in its queue.
void Group::run(const Call& call) {
  const Shape shape = shape_of(call, mailbox_.rank(), mailbox_.size());
  check_may_block();
  token_.take();
  if (listed_ || error_ || is_transfer(call.collective)) return queue(call, shape, Arrival::fresh);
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
  Task task(1);
  Request request{&call, shape, &task};
  complete({&request, 1}, arrival, thrown);
}

// With the token, which it releases. The requests share a task.
void Group::complete(std::span<Request> requests, Arrival arrival,
                     const std::exception_ptr& thrown) {
  const Task& task = *requests.front().task;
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
  context_->progress.wait(task);
  task.throw_if_failed();
}

void Group::run(std::span<const Call> batch) {
  if (batch.empty()) return;
  // On the stack for all but large batches: a repeated call does not allocate.
  std::array<std::byte, 64 * sizeof(Request)> room;
  std::pmr::monotonic_buffer_resource pool(room.data(), room.size());
  std::pmr::vector<Request> requests(&pool);
  requests.reserve(batch.size());
  Task task(batch.size());
  for (const Call& call : batch) {
    requests.push_back({&call, shape_of(call, mailbox_.rank(), mailbox_.size()), &task});
  }
  check_may_block();
  token_.take();
  complete(requests, Arrival::fresh);
}

void Group::start(const std::shared_ptr<AsyncTask>& task) {
  if (task->done()) return;
  {
    Turn turn(*this);
    turn.submitted = true;
    AsyncTask::keep_until_ended(task);
    submit(task->requests(), no_waiting, turn.endings);
  }
  if (!task->done()) context_->progress.leave_to_helper();
}

inline void Group::submit(std::span<Request> requests, Allowance allowance, Endings& endings) {
  if (!error_ && !transfers_ && is_transfer(requests.front().call->collective)) {
    try {
      transfers_ = std::make_unique<Transfers>(mailbox_, context_->kernels);
    } catch (...) {
      fail(std::current_exception(), endings);
    }
  }
  for (Request& request : requests) {
    if (error_) {
      endings.fail(request, error_);
    } else if (is_transfer(request.call->collective)) {
      transfers_->add(request);
    } else {
      collectives_.push(request);
    }
  }
  advance(allowance, endings);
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
  if (!collectives_.empty() && has_transfers()) allowance.polls = allowance.yields = 0;
  Patience patience(allowance, mailbox_, token_, context_->progress.courtesy());
  try {
    advance_collectives(patience, endings);
    while (has_transfers()) {
      if (transfers_->advance(endings)) {
        patience.moved();
        if (endings.any() || !patience.allows_another_pass()) break;
      } else if (!patience.wait()) {
        break;
      }
    }
  } catch (...) {
    fail(std::current_exception(), endings);
  }
}

inline void Group::advance_collectives(Patience& patience, Endings& endings) {
  while (const Request* request = collectives_.front()) {
    if (!mailbox_.post().history.in_call()) begin(*request->call, request->shape);
    if (!operation_.advance(patience)) return;
    mailbox_.post().history.finish(started_);
    endings.end(collectives_.pop());
    if (collectives_.empty()) return;
    // Somebody may be waiting for the call that has just ended.
    patience.stop_waiting();
    if (!patience.allows_another_pass()) return;
  }
}

void Group::inspect(Clock::time_point now) {
  Turn turn(*this);
  if (!busy()) return;
  try {
    const auto alarm = watch_.inspect(now, transfers_.get());
    if (!alarm) return;
    advance(no_waiting, turn.endings);
    if (watch_.still_holds(*alarm, transfers_.get())) fail(alarm->error, turn.endings);
  } catch (...) {
    fail(std::current_exception(), turn.endings);
  }
}

void Group::set_timeout(Seconds timeout) {
  const Turn turn(*this);
  watch_.set_timeout(timeout);
}

Diagnosis Group::diagnosis() {
  if (!collectives_.empty() || !has_transfers()) return Diagnosis(mailbox_);
  return Diagnosis(mailbox_, transfers_->first_pending());
}

void Group::enlist(Endings& endings) try {
  context_->progress.add(shared_from_this());
} catch (const std::bad_alloc&) {
  fail(context_->out_of_memory, endings);
}

void Group::fail(const std::exception_ptr& thrown, Endings& endings) try {
  const NoCancellation no_cancellation;
  const Diagnosis diagnosis = this->diagnosis();
  const auto own = [&](ErrorCode code, const char* what) {
    return diagnosis.error(code,
                           fmt::format("{} failed: {}", diagnosis.name_of(mailbox_.rank()), what));
  };
  try {
    try {
      std::rethrow_exception(thrown);
    } catch (const Disagreement& disagreement) {
      fail(diagnosis.explain(disagreement), endings);
    } catch (const Broken& broken) {
      fail(diagnosis.explain(broken), endings);
    }
  } catch (const Error& error) {
    fail(own(error.code(), error.what()), endings);
  } catch (const std::exception&) {
    fail(own(ErrorCode::system, "it ran out of memory."), endings);
  }
} catch (const std::bad_alloc&) {
  fail(context_->out_of_memory, endings);
}

void Group::fail(const Error& error, Endings& endings) {
  if (error_) return;
  const NoCancellation no_cancellation;
  error_ = std::make_exception_ptr(error);
  // First, since callers may free their buffers as soon as their calls have ended.
  mailbox_.fail(error);
  if (error.code() == ErrorCode::peer_died || error.code() == ErrorCode::peer_left) {
    tell_launcher_of_lost_peer();
  }
  while (!collectives_.empty()) endings.fail(collectives_.pop(), error_);
  if (transfers_) transfers_->fail(endings, error_);
}

void Group::abort(std::string_view reason) {
  Turn turn(*this);
  abort(reason, turn.endings);
}

void Group::abort(std::string_view reason, Endings& endings) try {
  const Diagnosis diagnosis = this->diagnosis();
  fail(diagnosis.error(ErrorCode::aborted, fmt::format("{} aborted the communicator{}",
                                                       diagnosis.name_of(mailbox_.rank()), reason)),
       endings);
} catch (const std::bad_alloc&) {
  fail(context_->out_of_memory, endings);
}

std::exception_ptr Group::error() {
  const Turn turn(*this);
  return error_;
}

// A rank whose last calls had nothing to wait for has had no other chance to learn of it.
void Group::warn_of_unseen_mismatch() try {
  mailbox_.gather_news();
  std::optional<Error> mismatch = Diagnosis(mailbox_).find_mismatch();
  if (!mismatch) mismatch = Diagnosis(mailbox_).find_unread();
  for (int rank = 0; !mismatch && rank < mailbox_.size(); ++rank) {
    const Post* post = mailbox_.post_of(rank);
    if (post != nullptr && post->failed() && post->failure_code == ErrorCode::mismatch) {
      mismatch = post->failure();
    }
  }
  if (mismatch) warn(mismatch->what());
} catch (const std::exception& error) {
  // The group must still close, or its peers would wait for it.
  warn(error.what());
}

void Group::close() {
  Turn turn(*this);
  if (busy()) abort(", by destroying it and all its handles.", turn.endings);
  if (!error_) warn_of_unseen_mismatch();
  mailbox_.close();
}

}  // namespace shoal::detail
