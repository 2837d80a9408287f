// Cancels, finalizes, shrinks and closes a group, and reacts to peers that do so.
#include <fmt/core.h>

#include "base/interrupt.hpp"
#include "engine/progress/callbacks.hpp"
#include "engine/progress/progress_guard.hpp"

namespace shoal::detail {

void Group::check_interrupt() {
  try {
    detail::check_interrupt();
  } catch (...) {
    interrupt();
    throw;
  }
}

void Group::interrupt() {
  context_->teardown.note_interrupt();
  abort(", since it was interrupted.");
}

std::exception_ptr Group::cancellation(const char* reason) {
  return std::make_exception_ptr(
      Error(ErrorCode::cancelled,
            fmt::format("a send or receive on \"{}\" was cancelled{}", transport_.name(), reason)));
}

bool Group::cancel(Task& task) {
  ProgressGuard guard(*this);
  // A transfer that the peer has already matched can no longer be cancelled.
  if (!task.done()) advance(no_waiting, guard.completions);
  if (task.done() || !p2p_) return false;
  const std::exception_ptr error = cancellation(".");
  bool any = false;
  for (Request& request : task.requests()) any |= p2p_->cancel(request, error, guard.completions);
  advance(no_waiting, guard.completions);
  guard.caller_returns = true;
  return any;
}

void Group::cancel_transfers(CompletionList& completions) {
  if (!has_transfers()) return;
  advance(no_waiting, completions);
  if (error_) return;
  const std::exception_ptr error = cancellation(", since its communicator is being destroyed.");
  for (int peer = any_source; peer < transport_.size(); ++peer) {
    p2p_->cancel_all(peer, error, completions);
  }
  advance(no_waiting, completions);
}

void Group::finalize() {
  check_may_block();
  const BlockedCaller caller(*this);
  Request request{nullptr};
  Task task({&request, 1});
  std::optional<TeardownState::Notice> notice;
  {
    ProgressGuard guard(*this);
    cancel_transfers(guard.completions);
    if (unfinished_collectives() != 0) {
      notice.emplace(context_->teardown,
                     Teardown{id_, last_collective(), Teardown::Kind::finalizing});
    }
    finalizers_.push(request);
  }
  context_->progress.wait(*this, task);
}

void Group::begin_shrink() {
  ProgressGuard guard(*this);
  transport_.control_block().shrinks = true;
  abort(".", guard.completions);
}

std::vector<Group::MemberState> Group::poll_members() {
  const ProgressGuard guard(*this);
  transport_.refresh_snapshots();
  std::vector<MemberState> members(transport_.size(), MemberState::awaited);
  for (int rank = 0; rank < transport_.size(); ++rank) {
    const ControlBlock* block = transport_.control_block_of(rank);
    // Read first, since a rank may shrink the group and then destroy it.
    const bool has_destroyed = block != nullptr && block->retired;
    if (block != nullptr && block->shrinks) {
      members[rank] = MemberState::shrinks;
    } else if (has_destroyed) {
      members[rank] = MemberState::has_destroyed;
    } else if (transport_.liveness_of(rank) != Liveness::alive) {
      members[rank] = MemberState::gone;
    } else {
      transport_.ask(rank);
    }
  }
  return members;
}

// This group's name, if the peer that published `notice` about it is waiting for this rank.
std::optional<std::string> Group::name_if_behind(const Teardown& notice, bool in_transfer) {
  const ProgressGuard guard(*this);
  if (is_closed_) return std::nullopt;
  // A thread that only waits for messages does not keep other threads from making the collectives.
  const ThreadState* const thread = &this_thread_state;
  if (notice.kind == Teardown::Kind::finalizing && in_transfer && thread != creator_ &&
      thread != last_submitter_) {
    return std::nullopt;
  }
  const bool is_behind = notice.kind == Teardown::Kind::shrinking
                             ? !notice.is_exempt(transport_.world_rank(transport_.rank()))
                             : !error_ && last_collective() < notice.count;
  if (!is_behind) return std::nullopt;
  return transport_.name();
}

// Called without the lock, since it locks another group, which may be doing the same to this one.
void Group::fail_if_blocked_by(const HangDetector::BlockingPeer& blocker) try {
  const Teardown& notice = blocker.notice;
  if (context_->teardown.has_followed(notice)) return;
  const bool finalizes = notice.kind == Teardown::Kind::finalizing;
  std::string cause = "was interrupted, and has made no call since.";
  const std::shared_ptr<Group> other = context_->teardown.find(notice.group);
  if (notice.kind != Teardown::Kind::interrupted) {
    const auto name =
        other ? other->name_if_behind(notice, blocker.point.peer != no_peer) : std::nullopt;
    if (!name) return;
    cause =
        finalizes
            ? fmt::format(
                  "is destroying \"{}\", where it waits for a call that not all members have made. "
                  "It may have met an error.",
                  *name)
            : fmt::format("is shrinking \"{}\", and waits for the other survivors to do the same.",
                          *name);
  }
  {
    ProgressGuard guard(*this);
    if (!busy()) return;
    const int peer = blocker.point.peer;
    const Diagnosis diagnosis(transport_, peer != no_peer ? p2p_->pending_on(peer) : std::nullopt);
    const Error error = diagnosis.error(finalizes ? ErrorCode::peer_left : ErrorCode::aborted,
                                        "{} {}", diagnosis.name_of(blocker.rank), cause);
    advance(no_waiting, guard.completions);
    if (error_ || !hang_detector_.is_still_at(blocker.point, p2p_.get())) return;
    fail(error, guard.completions);
  }
  if (finalizes)
    other->abort(", since it was waiting in another for a rank that destroys this one.");
} catch (const std::bad_alloc&) {
  ProgressGuard guard(*this);
  fail(context_->out_of_memory, guard.completions);
}

// A rank whose last calls waited for nothing has had no other chance to learn of a mismatch.
void Group::warn_of_unseen_mismatch() try {
  transport_.refresh_snapshots();
  if (const auto mismatch = Diagnosis(transport_).find_unseen_mismatch()) warn(mismatch->what());
} catch (const std::exception& error) {
  // The group must still close, or its peers would wait for it.
  warn(error.what());
}

void Group::close() {
  const InLibrary in_library;
  context_->teardown.remove(id_);
  ProgressGuard guard(*this);
  try {
    cancel_transfers(guard.completions);
  } catch (const std::bad_alloc&) {
    // The transfers are then aborted below.
  }
  if (unfinished_collectives() != 0 || has_requests())
    abort(", by destroying it and all its handles.", guard.completions);
  if (!error_) warn_of_unseen_mismatch();
  p2p_.reset();
  is_closed_ = true;
  transport_.close();
}

}  // namespace shoal::detail
