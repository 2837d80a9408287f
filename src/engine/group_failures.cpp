// Inspects a group's stalled calls, and fails them.
#include <fmt/core.h>

#include "engine/turn.hpp"

namespace shoal::detail {
namespace {

bool is_loss_of_peer(const Error& error) {
  return error.code() == ErrorCode::peer_died || error.code() == ErrorCode::peer_left;
}

}  // namespace

void Group::inspect(Clock::time_point now) {
  std::vector<Watch::Obstacle> obstacles;
  {
    Turn turn(*this);
    if (!busy()) return;
    try {
      if (has_transfers()) transfers_->note_stall();
      if (const auto alarm = watch_.inspect(now, transfers_.get())) raise(*alarm, turn.endings);
      // A thread that waits looks for itself. But a future's waiter is outside the library.
      if (const Request* current = current_collective(); current && current->task->is_awaited()) {
        watch_.find_obstacles(now, obstacles);
      }
    } catch (...) {
      fail(std::current_exception(), turn.endings);
    }
  }
  for (const Watch::Obstacle& obstacle : obstacles) judge(obstacle);
}

void Group::inspect_wait(Clock::time_point now, const Task& task, Clock::duration waited) {
  std::vector<Watch::Obstacle> obstacles;
  {
    Turn turn(*this);
    if (task.done()) return;
    try {
      const Call* call = task.requests().front().call;
      // For those that were started after `finalize` began.
      if (call == nullptr) cancel_transfers(turn.endings);
      if (call == nullptr || !is_transfer(call->collective)) {
        watch_.find_obstacles(now, obstacles);
        const bool is_held_up = !collectives_.empty() && current_collective() == nullptr;
        if (const auto timeout =
                is_held_up ? watch_.find_timeout_in_queue(now, waited) : std::nullopt) {
          fail(*timeout, turn.endings);
        }
      }
      for (const Transfers::Pending& transfer : awaited_transfers(task)) {
        if (error_) break;
        watch_.find_obstacles(now, *transfers_, transfer.peer, obstacles);
        const auto alarm = watch_.find_timeout(now, *transfers_, transfer, waited);
        if (alarm) raise(*alarm, turn.endings);
      }
    } catch (...) {
      fail(std::current_exception(), turn.endings);
    }
  }
  for (const Watch::Obstacle& obstacle : obstacles) judge(obstacle);
}

// One for each peer. `finalize` waits for all.
std::vector<Transfers::Pending> Group::awaited_transfers(const Task& task) const {
  std::vector<Transfers::Pending> found;
  if (!transfers_) return found;
  if (task.requests().front().call == nullptr) {
    for (int peer = 0; peer < mailbox_.size(); ++peer) {
      if (const auto pending = transfers_->pending_on(peer)) found.push_back(*pending);
    }
  }
  std::vector<bool> is_found(mailbox_.size() + 1);
  for (const Request& request : task.requests()) {
    if (request.state == Request::State::none || is_found[request.peer + 1]) continue;
    is_found[request.peer + 1] = true;
    found.push_back(Transfers::describe(request));
  }
  return found;
}

void Group::raise(const Watch::Alarm& alarm, Endings& endings) {
  advance(no_waiting, endings);
  if (error_ || !watch_.stands_at(alarm.position, transfers_.get())) return;
  if (!fail_open_transfers(alarm, endings)) fail(alarm.error, endings);
}

// A peer may go while a receive that was never needed is open. That must not fail the other calls.
bool Group::fail_open_transfers(const Watch::Alarm& alarm, Endings& endings) {
  if (alarm.position.peer == nobody || !is_loss_of_peer(alarm.error)) return false;
  const int peer = transfers_->pending_on(alarm.position.peer) ? alarm.position.peer : any_source;
  if (transfers_->is_awaited(peer)) return false;
  tell_launcher_of_lost_peer();
  transfers_->cancel_all(peer, std::make_exception_ptr(alarm.error), endings);
  return !transfers_->pending_on(peer);
}

void Group::set_timeout(Seconds timeout) {
  const Turn turn(*this);
  watch_.set_timeout(timeout);
}

Diagnosis Group::diagnosis() {
  if (current_collective() != nullptr || !transfers_) return Diagnosis(mailbox_);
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
  if (error_ || is_closed_) return;
  const NoCancellation no_cancellation;
  error_ = std::make_exception_ptr(error);
  // First, since callers may free their buffers as soon as their calls have ended.
  mailbox_.fail(error);
  if (is_loss_of_peer(error)) tell_launcher_of_lost_peer();
  while (Request* request = collectives_.front()) {
    if (request->call == nullptr) {
      remove_placeholder(*request);
    } else if (!std::exchange(collectives_.pop().is_held, false)) {
      // One that is held fails when it starts.
      endings.fail(*request, error_);
    }
  }
  if (transfers_) std::exchange(transfers_, nullptr)->fail(endings, error_);
}

void Group::abort(std::string_view reason) {
  Turn turn(*this);
  if (!is_closed_) abort(reason, turn.endings);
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

}  // namespace shoal::detail
