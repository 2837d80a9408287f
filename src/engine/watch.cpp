#include "engine/watch.hpp"

#include <fmt/core.h>

#include "engine/diagnosis.hpp"

namespace shoal::detail {
namespace {

// Ranks that one Ctrl-C has reached at different points get this long to meet in their next call.
constexpr std::chrono::seconds interrupt_grace(2);

}  // namespace

Watch::Position Watch::collective_position() const {
  const History& history = mailbox_.post().history;
  return {nobody, operation_.steps_taken() + history.started() + history.finished(),
          operation_.waits_for()};
}

std::optional<Watch::Alarm> Watch::inspect(Clock::time_point now, Transfers* transfers) {
  mailbox_.gather_news();
  std::optional<Alarm> alarm = inspect_collective(now);
  if (transfers == nullptr || !transfers->busy()) return alarm;
  if (const auto first = transfers->first_pending()) {
    mailbox_.post().pending_transfer.set(first->signature, first->peer);
  }
  for (int peer = 0; !alarm && peer < mailbox_.size(); ++peer) {
    alarm = inspect_transfers(now, *transfers, peer);
  }
  return alarm ? alarm : inspect_transfers(now, *transfers, any_source);
}

std::optional<Watch::Alarm> Watch::inspect_collective(Clock::time_point now) {
  Post& post = mailbox_.post();
  if (!post.history.in_call()) return std::nullopt;
  const Position position = collective_position();
  post.waits_for = position.waits_for;
  post.waits_in = post.history.started();
  const auto stall = stall_.length(position.steps, now);
  if (!stall) return std::nullopt;
  if (position.waits_for >= 0) mailbox_.ask(position.waits_for);
  std::optional<Error> fault = Diagnosis(mailbox_, {}, position.waits_for).find_fault();
  if (!fault) fault = check_timeout({}, position.waits_for, *stall);
  return fault ? std::optional(Alarm{*fault, position}) : std::nullopt;
}

std::optional<Watch::Alarm> Watch::inspect_transfers(Clock::time_point now, Transfers& transfers,
                                                     int peer) {
  if (peer != any_source && transfers.owes(peer)) {
    mailbox_.ask(peer);
    if (Diagnosis(mailbox_).has_gone(peer)) transfers.forget(peer);
  }
  std::optional<Error> fault;
  if (const auto pending = transfers.pending_on(peer)) {
    if (!transfers.stall_with(peer).length(transfers.steps_with(peer), now)) return std::nullopt;
    peer == any_source ? ask_all() : mailbox_.ask(peer);
    fault = Diagnosis(mailbox_, pending, peer).find_fault();
  } else if (const auto from_any = transfers.pending_on(any_source)) {
    // Without a connection, its death would go unnoticed.
    if (mailbox_.post_of(peer) == nullptr) mailbox_.ask(peer);
    fault = Diagnosis(mailbox_, from_any).find_casualty(peer);
  }
  return fault ? std::optional(Alarm{*fault, {peer, transfers.steps_with(peer)}}) : std::nullopt;
}

std::optional<Watch::Alarm> Watch::find_timeout(Clock::time_point now, Transfers& transfers,
                                                Transfers::Pending transfer,
                                                Clock::duration waited) {
  const Position position{transfer.peer, transfers.steps_with(transfer.peer)};
  const auto stall = transfers.stall_with(transfer.peer).length(position.steps, now);
  if (!stall) return std::nullopt;
  const auto timeout = check_timeout(transfer, transfer.peer, std::min(*stall, waited));
  return timeout ? std::optional(Alarm{*timeout, position}) : std::nullopt;
}

std::optional<Error> Watch::find_timeout_in_queue(Clock::time_point now, Clock::duration waited) {
  const auto stall = stall_.length(collective_position().steps, now);
  if (!stall || std::min(*stall, waited) <= timeout_) return std::nullopt;
  const Diagnosis diagnosis(mailbox_);
  return diagnosis.error(
      ErrorCode::timeout,
      fmt::format("{} timed out after {:g} s, behind an earlier collective that its stream has not "
                  "reached. A communicator's collectives run in the order in which they were made.",
                  diagnosis.name_of(mailbox_.rank()), timeout_.count()));
}

std::optional<Error> Watch::check_timeout(std::optional<Transfers::Pending> transfer, int awaited,
                                          Clock::duration stall) {
  // The message of a timeout tells of every member.
  if (stall > timeout_ - std::chrono::milliseconds(200)) ask_all();
  if (stall <= timeout_) return std::nullopt;
  return Diagnosis(mailbox_, transfer, awaited).timeout(timeout_);
}

void Watch::ask_all() {
  for (int rank = 0; rank < mailbox_.size(); ++rank) mailbox_.ask(rank);
}

void Watch::find_obstacles(Clock::time_point now, std::vector<Obstacle>& found) {
  const History& history = mailbox_.post().history;
  const Position position = collective_position();
  if (!history.in_call() || position.waits_for < 0) return;
  const auto is_idle = [&](int rank) {
    const Post* post = mailbox_.post_of(rank);
    return post == nullptr ||
           (!post->history.in_call() && post->history.started() < history.started());
  };
  if (is_idle(position.waits_for)) return observe(now, position.waits_for, position, found);
  // It has made the call. If it is tearing down, nobody there asks who holds that call up.
  if (mailbox_.teardown_of(position.waits_for).kind == Teardown::Kind::none) return;
  ask_all();
  for (int rank = 0; rank < mailbox_.size(); ++rank) {
    if (is_idle(rank)) observe(now, rank, position, found);
  }
}

void Watch::find_obstacles(Clock::time_point now, const Transfers& transfers, int peer,
                           std::vector<Obstacle>& found) {
  const Position position{peer, transfers.steps_with(peer)};
  if (peer != any_source) return observe(now, peer, position, found);
  for (int rank = 0; rank < mailbox_.size(); ++rank) {
    // Another rank's message may well come, and let us make the call that this one waits for.
    const bool may_recover =
        mailbox_.size() > 2 && mailbox_.teardown_of(rank).kind == Teardown::Kind::finalizing;
    if (!may_recover) observe(now, rank, position, found);
  }
}

void Watch::observe(Clock::time_point now, int rank, const Position& position,
                    std::vector<Obstacle>& found) {
  const Teardown notice = mailbox_.teardown_of(rank);
  if (notice.kind == Teardown::Kind::none || rank == mailbox_.rank()) return;
  Sighting& first = sightings_[{position.peer, rank}];
  if (first.steps != position.steps || first.notice.kind != notice.kind ||
      first.notice.group != notice.group || first.notice.count != notice.count) {
    first = {position.steps, notice, now};
  }
  const bool has_lasted = notice.kind == Teardown::Kind::interrupted
                              ? now - first.time > interrupt_grace
                              : notice.inspections - first.notice.inspections >= 2;
  if (has_lasted) found.push_back({rank, notice, position});
}

bool Watch::stands_at(const Position& position, const Transfers* transfers) const {
  if (position.peer != nobody) {
    return transfers != nullptr && transfers->has_requests() &&
           transfers->steps_with(position.peer) == position.steps;
  }
  const Position present = collective_position();
  return present.steps == position.steps && present.waits_for == position.waits_for;
}

}  // namespace shoal::detail
