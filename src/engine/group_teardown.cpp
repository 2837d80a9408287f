// Cancels, finalizes, shrinks and closes a group, and answers the peers that do so.
#include <fmt/core.h>

#include "base/interrupt.hpp"
#include "engine/callbacks.hpp"
#include "engine/turn.hpp"

namespace shoal::detail {

void Group::check_interrupt() try { detail::check_interrupt(); } catch (...) {
  interrupt();
  throw;
}

void Group::interrupt() {
  context_->teardown.note_interrupt();
  abort(", since it was interrupted.");
}

std::exception_ptr Group::cancellation(const char* reason) {
  return std::make_exception_ptr(
      Error(ErrorCode::cancelled, fmt::format("a send or receive on \"{}\" was cancelled{}",
                                              mailbox_.post().name.data(), reason)));
}

bool Group::cancel(Task& task) {
  Turn turn(*this);
  // A match that has been made elsewhere wins.
  if (!task.done()) advance(no_waiting, turn.endings);
  if (task.done() || !transfers_) return false;
  const std::exception_ptr error = cancellation(".");
  bool any = false;
  for (Request& request : task.requests()) any |= transfers_->cancel(request, error, turn.endings);
  advance(no_waiting, turn.endings);
  turn.leaves_to_helper = true;
  return any;
}

void Group::cancel_transfers(Endings& endings) {
  if (!has_transfers()) return;
  advance(no_waiting, endings);
  if (error_) return;
  const std::exception_ptr error = cancellation(", since its communicator is being destroyed.");
  for (int peer = any_source; peer < mailbox_.size(); ++peer) {
    transfers_->cancel_all(peer, error, endings);
  }
  advance(no_waiting, endings);
}

void Group::finalize() {
  check_may_block();
  const BlockedCaller caller(*this);
  Request request{nullptr};
  Task task({&request, 1});
  std::optional<TeardownState::Notice> notice;
  {
    Turn turn(*this);
    cancel_transfers(turn.endings);
    if (unfinished_collectives() != 0) {
      const std::uint64_t last = mailbox_.post().history.finished() + unfinished_collectives();
      notice.emplace(context_->teardown, Teardown{id_, last, Teardown::Kind::finalizing});
    }
    finalizers_.push(request);
  }
  context_->progress.wait(*this, task);
}

void Group::begin_shrink() {
  Turn turn(*this);
  mailbox_.post().shrinks = true;
  abort(".", turn.endings);
}

std::vector<Group::Attendance> Group::poll_attendance() {
  const Turn turn(*this);
  mailbox_.gather_news();
  std::vector<Attendance> members(mailbox_.size(), Attendance::awaited);
  for (int rank = 0; rank < mailbox_.size(); ++rank) {
    const Post* post = mailbox_.post_of(rank);
    // Read first, since a rank may shrink the group and then destroy it.
    const bool has_destroyed = post != nullptr && post->retired;
    if (post != nullptr && post->shrinks) {
      members[rank] = Attendance::shrinks;
    } else if (has_destroyed) {
      members[rank] = Attendance::has_destroyed;
    } else if (mailbox_.life_of(rank) != Life::alive) {
      members[rank] = Attendance::gone;
    } else {
      mailbox_.ask(rank);
    }
  }
  return members;
}

// The name of this group, if the peer that shows `notice` about it is waiting for this rank.
std::optional<std::string> Group::name_if_behind(const Teardown& notice, bool in_transfer) {
  const Turn turn(*this);
  if (is_closed_) return std::nullopt;
  // A thread that only listens for messages does not keep the others from their collectives.
  const std::thread::id thread = std::this_thread::get_id();
  if (notice.kind == Teardown::Kind::finalizing && in_transfer && thread != creator_ &&
      thread != last_submitter_) {
    return std::nullopt;
  }
  const bool is_behind =
      notice.kind == Teardown::Kind::shrinking
          ? !notice.is_exempt(mailbox_.world_rank(mailbox_.rank()))
          : !error_ && mailbox_.post().history.finished() + unfinished_collectives() < notice.count;
  return is_behind ? std::optional<std::string>(mailbox_.post().name.data()) : std::nullopt;
}

// Without the token: it looks into another group, whose own inspection may be looking into this
// one.
void Group::judge(const Watch::Obstacle& obstacle) try {
  const Teardown& notice = obstacle.notice;
  if (context_->teardown.has_followed(notice)) return;
  const bool finalizes = notice.kind == Teardown::Kind::finalizing;
  std::string cause = "was interrupted, and has made no call since.";
  const std::shared_ptr<Group> other = context_->teardown.find(notice.group);
  if (notice.kind != Teardown::Kind::interrupted) {
    const auto name =
        other ? other->name_if_behind(notice, obstacle.position.peer != nobody) : std::nullopt;
    if (!name) return;
    cause = finalizes ? fmt::format(
                            "is destroying \"{}\", where it waits for a call that not all "
                            "members have made. It may have met an error.",
                            *name)
                      : fmt::format(
                            "is shrinking \"{}\", and waits for the other survivors to "
                            "do the same.",
                            *name);
  }
  {
    Turn turn(*this);
    if (!busy()) return;
    const int peer = obstacle.position.peer;
    const Diagnosis diagnosis(mailbox_,
                              peer != nobody ? transfers_->pending_on(peer) : std::nullopt);
    const Error error = diagnosis.error(finalizes ? ErrorCode::peer_left : ErrorCode::aborted,
                                        diagnosis.name_of(obstacle.rank) + " " + cause);
    advance(no_waiting, turn.endings);
    if (error_ || !watch_.stands_at(obstacle.position, transfers_.get())) return;
    fail(error, turn.endings);
  }
  if (finalizes)
    other->abort(", since it was waiting in another for a rank that destroys this one.");
} catch (const std::bad_alloc&) {
  Turn turn(*this);
  fail(context_->out_of_memory, turn.endings);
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
  const InLibrary in_library;
  context_->teardown.remove(id_);
  Turn turn(*this);
  try {
    cancel_transfers(turn.endings);
  } catch (const std::bad_alloc&) {
    // They are aborted instead.
  }
  if (unfinished_collectives() != 0 || has_requests())
    abort(", by destroying it and all its handles.", turn.endings);
  if (!error_) warn_of_unseen_mismatch();
  transfers_.reset();
  is_closed_ = true;
  mailbox_.close();
}

}  // namespace shoal::detail
