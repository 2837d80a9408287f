// Inspects a group's stalled calls, and fails them.
#include "engine/progress/progress_guard.hpp"

namespace shoal::detail {
namespace {

bool is_loss_of_peer(const Error& error) {
  return error.code() == ErrorCode::peer_died || error.code() == ErrorCode::peer_left;
}

}  // namespace

// Runs `check` under the lock, and afterwards acts on the blocking peers that it has listed.
template <class Check>
void Group::inspect_with(Check check) {
  std::vector<HangDetector::BlockingPeer> blockers;
  {
    ProgressGuard guard(*this);
    try {
      check(guard.completions, blockers);
    } catch (...) {
      fail(std::current_exception(), guard.completions);
    }
  }
  for (const HangDetector::BlockingPeer& blocker : blockers) fail_if_blocked_by(blocker);
}

void Group::inspect(Clock::time_point now) {
  inspect_with([&](CompletionList& completions, auto& blockers) {
    if (!busy()) return;
    if (has_transfers()) p2p_->note_stall();
    if (id_mismatch_) id_mismatch_->note_calls();
    const auto report = hang_detector_.inspect(now, p2p_.get());
    if (report) fail_if_still_stalled(*report, completions);
    // `inspect_wait` covers a waiting thread, but not a program that waits through a callback.
    if (const Request* current = current_collective(); current && current->task->is_awaited()) {
      hang_detector_.find_blocking_peers(now, blockers);
    }
  });
}

void Group::inspect_wait(Clock::time_point now, const Task& task, Clock::duration waited) {
  inspect_with([&](CompletionList& completions, auto& blockers) {
    if (task.done()) return;
    const bool finalizes = task.requests().front().call == nullptr;
    // Transfers may have been started after `finalize` began.
    if (finalizes) cancel_transfers(completions);
    if (finalizes || task.is_collective()) {
      transport_.wait_timer().note_blocked_thread(now);
      hang_detector_.find_blocking_peers(now, blockers);
      if (!collectives_.empty() && current_collective() == nullptr) {
        const auto timeout = hang_detector_.find_timeout_in_queue(now, waited);
        if (timeout) fail(*timeout, completions);
      }
    }
    for (const PointToPoint::Pending& transfer : awaited_transfers(task)) {
      if (error_) break;
      hang_detector_.find_blocking_peers(now, *p2p_, transfer.peer, blockers);
      const auto report = hang_detector_.find_timeout(now, *p2p_, transfer, waited);
      if (report) fail_if_still_stalled(*report, completions);
    }
  });
  if (id_mismatch_) fail_if_ids_differ(now, task, waited);
}

void Group::set_origin(GroupOrigin origin) {
  id_mismatch_.emplace(transport_, context_->teardown, std::move(origin), creator_);
}

// The other members learn of it as of any failure: this rank joins their groups, and fails those.
void Group::fail_if_ids_differ(Clock::time_point now, const Task& task,
                               Clock::duration waited) try {
  ProgressGuard guard(*this);
  if (error_ || task.done()) return;
  int awaited = no_peer;
  const bool finalizes = task.requests().front().call == nullptr;
  if ((finalizes || task.is_collective()) && current_collective() != nullptr)
    awaited = runner_.waits_for();
  for (const auto& transfer : awaited_transfers(task)) awaited = std::max(awaited, transfer.peer);
  const auto siblings = id_mismatch_->inspect_wait(now, waited, awaited, &this_thread_state);
  if (siblings.empty()) return;
  const Error error =
      diagnosis().error(ErrorCode::mismatch, "{}", id_mismatch_->describe(siblings));
  std::vector<int> members(transport_.size());
  for (int rank = 0; rank < transport_.size(); ++rank) members[rank] = transport_.world_rank(rank);
  for (const IdMismatchDetector::Sibling& sibling : siblings) {
    GroupTransport joined(context_->allocator, context_->net(), transport_.network(), sibling.group,
                          members, transport_.rank(), sibling.name);
    joined.fail(error);
    joined.close();
  }
  fail(error, guard.completions);
} catch (const std::exception&) {
  ProgressGuard guard(*this);
  fail(std::current_exception(), guard.completions);
}

// The transfers that `task` waits for, one for each peer. `finalize` waits for all the group's.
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

// What a peer sent before it failed may have arrived since the report, and may be enough.
void Group::fail_if_still_stalled(const HangDetector::StallReport& report,
                                  CompletionList& completions) {
  advance(no_waiting, completions);
  if (error_ || !hang_detector_.is_still_at(report.point, p2p_.get())) return;
  if (!fail_open_transfers(report, completions)) fail(report.error, completions);
}

// A peer may leave or die while a receive that was never needed is open. That fails only the
// transfers with that peer. Returns whether this has dealt with the report.
bool Group::fail_open_transfers(const HangDetector::StallReport& report,
                                CompletionList& completions) {
  if (report.point.peer == no_peer || !is_loss_of_peer(report.error)) return false;
  const int peer = p2p_->pending_on(report.point.peer) ? report.point.peer : any_source;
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

void Group::add_to_progress(CompletionList& completions) try {
  context_->progress.add(shared_from_this());
} catch (const std::bad_alloc&) {
  fail(context_->out_of_memory, completions);
}

void Group::fail(const std::exception_ptr& thrown, CompletionList& completions) try {
  const NoCancellation no_cancellation;
  const Diagnosis diagnosis = this->diagnosis();
  const auto own = [&](ErrorCode code, const char* what) {
    return diagnosis.error(code, "{} failed: {}", diagnosis.own_name(), what);
  };
  try {
    try {
      std::rethrow_exception(thrown);
    } catch (const SignatureMismatch& mismatch) {
      fail(diagnosis.explain(mismatch), completions);
    } catch (const CallRefused& refused) {
      const Error error = diagnosis.error(refused.error.code(), "{}", refused.error.what());
      transport_.control_block().call_log.finish(started_);
      completions.fail(collectives_.pop(), std::make_exception_ptr(error));
    } catch (const PeerFailed&) {
      fail(diagnosis.explain_peer_failure(), completions);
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
  // This comes first: it revokes the zero-copy sends, whose buffers the callers may free as soon as
  // their calls have ended.
  transport_.fail(error);
  if (is_loss_of_peer(error)) tell_launcher_of_lost_peer();
  if (id_mismatch_ && error.code() == ErrorCode::mismatch) id_mismatch_->note_mismatch();
  while (Request* request = collectives_.front()) {
    if (request->call == nullptr) {
      remove_placeholder(*request);
    } else if (!std::exchange(collectives_.pop().is_held, false)) {
      // A held request fails later, when it is started.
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
  fail(diagnosis.error(ErrorCode::aborted, "{} aborted the communicator{}", diagnosis.own_name(),
                       reason),
       completions);
} catch (const std::bad_alloc&) {
  fail(context_->out_of_memory, completions);
}

std::exception_ptr Group::error() {
  const ProgressGuard guard(*this);
  return error_;
}

}  // namespace shoal::detail
