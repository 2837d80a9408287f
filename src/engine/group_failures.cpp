// Inspects a group's stalled calls, and fails them.
#include <fmt/core.h>

#include "engine/progress/progress_guard.hpp"

namespace shoal::detail {
namespace {

bool is_loss_of_peer(const Error& error) {
  return error.code() == ErrorCode::peer_died || error.code() == ErrorCode::peer_left;
}

}  // namespace

void Group::inspect(Clock::time_point now) {
  std::vector<HangDetector::Obstacle> obstacles;
  {
    ProgressGuard guard(*this);
    if (!busy()) return;
    try {
      if (has_transfers()) p2p_->note_stall();
      if (const auto report = hang_detector_.inspect(now, p2p_.get()))
        raise(*report, guard.completions);
      // A thread that waits looks for itself. But a future's waiter is outside the library.
      if (const Request* current = current_collective(); current && current->task->is_awaited()) {
        hang_detector_.find_obstacles(now, obstacles);
      }
    } catch (...) {
      fail(std::current_exception(), guard.completions);
    }
  }
  for (const HangDetector::Obstacle& obstacle : obstacles) judge(obstacle);
}

void Group::inspect_wait(Clock::time_point now, const Task& task, Clock::duration waited) {
  std::vector<HangDetector::Obstacle> obstacles;
  {
    ProgressGuard guard(*this);
    if (task.done()) return;
    try {
      const Call* call = task.requests().front().call;
      // For those that were started after `finalize` began.
      if (call == nullptr) cancel_transfers(guard.completions);
      if (call == nullptr || !is_point_to_point(call->collective)) {
        hang_detector_.find_obstacles(now, obstacles);
        const bool is_held_up = !collectives_.empty() && current_collective() == nullptr;
        if (const auto timeout =
                is_held_up ? hang_detector_.find_timeout_in_queue(now, waited) : std::nullopt) {
          fail(*timeout, guard.completions);
        }
      }
      for (const PointToPoint::Pending& transfer : awaited_transfers(task)) {
        if (error_) break;
        hang_detector_.find_obstacles(now, *p2p_, transfer.peer, obstacles);
        const auto report = hang_detector_.find_timeout(now, *p2p_, transfer, waited);
        if (report) raise(*report, guard.completions);
      }
    } catch (...) {
      fail(std::current_exception(), guard.completions);
    }
  }
  for (const HangDetector::Obstacle& obstacle : obstacles) judge(obstacle);
}

// One for each peer. `finalize` waits for all.
std::vector<PointToPoint::Pending> Group::awaited_transfers(const Task& task) const {
  std::vector<PointToPoint::Pending> found;
  if (!p2p_) return found;
  if (task.requests().front().call == nullptr) {
    for (int peer = 0; peer < transport_.size(); ++peer) {
      if (const auto pending = p2p_->pending_on(peer)) found.push_back(*pending);
    }
  }
  std::vector<bool> is_found(transport_.size() + 1);
  for (const Request& request : task.requests()) {
    if (request.state == Request::State::none || is_found[request.peer + 1]) continue;
    is_found[request.peer + 1] = true;
    found.push_back(PointToPoint::describe(request));
  }
  return found;
}

void Group::raise(const HangDetector::StallReport& report, CompletionList& completions) {
  advance(no_waiting, completions);
  if (error_ || !hang_detector_.stands_at(report.position, p2p_.get())) return;
  if (!fail_open_transfers(report, completions)) fail(report.error, completions);
}

// A peer may go while a receive that was never needed is open. That must not fail the other calls.
bool Group::fail_open_transfers(const HangDetector::StallReport& report,
                                CompletionList& completions) {
  if (report.position.peer == no_peer || !is_loss_of_peer(report.error)) return false;
  const int peer = p2p_->pending_on(report.position.peer) ? report.position.peer : any_source;
  if (p2p_->is_awaited(peer)) return false;
  tell_launcher_of_lost_peer();
  p2p_->cancel_all(peer, std::make_exception_ptr(report.error), completions);
  return !p2p_->pending_on(peer);
}

void Group::set_timeout(Seconds timeout) {
  const ProgressGuard guard(*this);
  hang_detector_.set_timeout(timeout);
}

Diagnosis Group::diagnosis() {
  if (current_collective() != nullptr || !p2p_) return Diagnosis(transport_);
  return Diagnosis(transport_, p2p_->first_pending());
}

void Group::enlist(CompletionList& completions) try {
  context_->progress.add(shared_from_this());
} catch (const std::bad_alloc&) {
  fail(context_->out_of_memory, completions);
}

void Group::fail(const std::exception_ptr& thrown, CompletionList& completions) try {
  const NoCancellation no_cancellation;
  const Diagnosis diagnosis = this->diagnosis();
  const auto own = [&](ErrorCode code, const char* what) {
    return diagnosis.error(
        code, fmt::format("{} failed: {}", diagnosis.name_of(transport_.rank()), what));
  };
  try {
    try {
      std::rethrow_exception(thrown);
    } catch (const SignatureMismatch& disagreement) {
      fail(diagnosis.explain(disagreement), completions);
    } catch (const PeerFailed& broken) {
      fail(diagnosis.explain(broken), completions);
    }
  } catch (const Error& error) {
    fail(own(error.code(), error.what()), completions);
  } catch (const std::exception&) {
    fail(own(ErrorCode::system, "it ran out of memory."), completions);
  }
} catch (const std::bad_alloc&) {
  fail(context_->out_of_memory, completions);
}

void Group::fail(const Error& error, CompletionList& completions) {
  if (error_ || is_closed_) return;
  const NoCancellation no_cancellation;
  error_ = std::make_exception_ptr(error);
  // First, since callers may free their buffers as soon as their calls have ended.
  transport_.fail(error);
  if (is_loss_of_peer(error)) tell_launcher_of_lost_peer();
  while (Request* request = collectives_.front()) {
    if (request->call == nullptr) {
      remove_placeholder(*request);
    } else if (!std::exchange(collectives_.pop().is_held, false)) {
      // One that is held fails when it starts.
      completions.fail(*request, error_);
    }
  }
  if (p2p_) std::exchange(p2p_, nullptr)->fail(completions, error_);
}

void Group::abort(std::string_view reason) {
  ProgressGuard guard(*this);
  if (!is_closed_) abort(reason, guard.completions);
}

void Group::abort(std::string_view reason, CompletionList& completions) try {
  const Diagnosis diagnosis = this->diagnosis();
  fail(diagnosis.error(ErrorCode::aborted,
                       fmt::format("{} aborted the communicator{}",
                                   diagnosis.name_of(transport_.rank()), reason)),
       completions);
} catch (const std::bad_alloc&) {
  fail(context_->out_of_memory, completions);
}

std::exception_ptr Group::error() {
  const ProgressGuard guard(*this);
  return error_;
}

}  // namespace shoal::detail
