#include "engine/group.hpp"

#include <fmt/core.h>

#include <memory_resource>

#include "engine/callbacks.hpp"

namespace shoal::detail {
namespace {

// Enough to send a small call on its way. The rest is for whoever waits, or for the helper.
constexpr Allowance no_waiting{0, 0, 2};

}  // namespace

// Holds the token. On release it tells everybody concerned what happened meanwhile.
class Group::Turn {
 public:
  explicit Turn(Group& group) : group_(group), was_listed_(lock(group)) {}
  Turn(Group& group, std::adopt_lock_t /*locked*/) : group_(group), was_listed_(group.listed_) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  ~Turn() {
    Progress& progress = group_.context_->progress;
    group_.mailbox_.wake_peers();
    const bool listed = group_.listed_ = group_.busy();
    if (listed && !was_listed_) progress.add(group_.shared_from_this());
    if (was_listed_ && !listed) progress.remove(group_);
    group_.token_.unlock();
    // A call that began and ended in this turn concerns no other thread.
    if (was_listed_ ? endings.any() || submitted : listed) progress.wake_drivers();
    // Last, since a callback may destroy the group.
    endings.run_callbacks();
  }

  Endings endings;
  bool submitted = false;

 private:
  static bool lock(Group& group) {
    if (!group.token_.try_lock()) {
      ++group.contenders_;
      group.token_.lock();
      --group.contenders_;
    }
    return group.listed_;
  }

  Group& group_;
  bool was_listed_;
};

Group::Group(std::shared_ptr<Context> context, std::uint64_t id, std::span<const int> members,
             int rank, std::string_view name, const Settings& settings)
    : context_(std::move(context)),
      planner_(context_->planner(static_cast<int>(members.size()), rank, settings)),
      mailbox_(context_->station, id, members, rank, name),
      operation_(mailbox_, context_->kernels),
      watch_(mailbox_, operation_, settings.timeout) {}

void Group::run(const Call& call) {
  Task task(1);
  Request request{&call, shape_of(call, mailbox_.rank(), mailbox_.size()), &task};
  run(task, {&request, 1});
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
  run(task, requests);
}

inline void Group::run(Task& task, std::span<Request> requests) {
  check_may_block();
  {
    Turn turn(*this);
    turn.submitted = true;
    submit(requests, context_->progress.first_allowance(), turn.endings);
  }
  if (!task.done()) context_->progress.wait(task);
  task.throw_if_failed();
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
      fail_with_current_exception(endings);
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
  if (contenders_ != 0 || !token_.try_lock()) {
    // The holder may need this core.
    sched_yield();
    return true;
  }
  Turn turn(*this, std::adopt_lock);
  const std::uint64_t before = steps();
  advance(allowance, turn.endings);
  return steps() != before || turn.endings.any();
}

inline void Group::advance(Allowance allowance, Endings& endings) {
  // Waiting for one kind of call would hold up the other.
  if (!collectives_.empty() && has_transfers()) allowance.polls = allowance.yields = 0;
  Patience patience(allowance, mailbox_, contenders_);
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
    fail_with_current_exception(endings);
  }
}

inline void Group::advance_collectives(Patience& patience, Endings& endings) {
  while (const Request* request = collectives_.front()) {
    History& history = mailbox_.post().history;
    if (!running_) {
      const Shape& shape = request->shape;
      const Plan& plan = planner_.plan_for(shape.signature, shape.bytes);
      const Signature signature = shape.signature.marked(mark_, plan.algorithm);
      mark_ = signature.next_mark();
      history.start(++started_, signature);
      operation_.start(*request->call, shape, plan, signature);
      running_ = true;
    }
    if (!operation_.advance(patience)) return;
    running_ = false;
    history.finish(started_);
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
    fail_with_current_exception(turn.endings);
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

void Group::fail_with_current_exception(Endings& endings) {
  const Diagnosis diagnosis = this->diagnosis();
  const auto own = [&](ErrorCode code, const char* what) {
    return diagnosis.error(code,
                           fmt::format("{} failed: {}", diagnosis.name_of(mailbox_.rank()), what));
  };
  try {
    try {
      throw;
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
}

void Group::fail(const Error& error, Endings& endings) {
  if (error_) return;
  error_ = std::make_exception_ptr(error);
  // First, since callers may free their buffers as soon as their calls have ended.
  mailbox_.fail(error);
  if (error.code() == ErrorCode::peer_died || error.code() == ErrorCode::peer_left) {
    tell_launcher_of_lost_peer();
  }
  running_ = false;
  while (!collectives_.empty()) endings.fail(collectives_.pop(), error_);
  if (transfers_) transfers_->fail(endings, error_);
}

void Group::abort(std::string_view reason) {
  Turn turn(*this);
  abort(reason, turn.endings);
}

void Group::abort(std::string_view reason, Endings& endings) {
  const Diagnosis diagnosis = this->diagnosis();
  fail(diagnosis.error(ErrorCode::aborted, fmt::format("{} aborted the communicator{}",
                                                       diagnosis.name_of(mailbox_.rank()), reason)),
       endings);
}

std::exception_ptr Group::error() {
  const Turn turn(*this);
  return error_;
}

// A rank whose last calls had nothing to wait for has had no other chance to learn of it.
void Group::warn_of_unseen_mismatch() {
  std::optional<Error> mismatch = Diagnosis(mailbox_).find_mismatch();
  for (int rank = 0; !mismatch && rank < mailbox_.size(); ++rank) {
    const Post* post = mailbox_.post_of(rank);
    if (post != nullptr && post->failed() && post->failure_code == ErrorCode::mismatch) {
      mismatch = post->failure();
    }
  }
  if (mismatch) warn(mismatch->what());
}

void Group::close() {
  Turn turn(*this);
  if (busy()) abort(", by destroying it and all its handles.", turn.endings);
  if (!error_) warn_of_unseen_mismatch();
  mailbox_.close();
}

}  // namespace shoal::detail
