#include "engine/watch.hpp"

#include "engine/diagnosis.hpp"

namespace shoal::detail {

std::uint64_t Watch::collective_steps() const {
  const History& history = mailbox_.post().history;
  return operation_.steps_taken() + history.started() + history.finished();
}

std::optional<Watch::Alarm> Watch::inspect(Clock::time_point now, Transfers* transfers) {
  mailbox_.gather_news();
  std::optional<Alarm> alarm = inspect_collective(now);
  if (transfers == nullptr || !transfers->busy()) return alarm;
  const auto [signature, first_peer] = transfers->first_pending();
  mailbox_.post().pending_transfer.set(signature, first_peer);
  for (int peer = 0; !alarm && peer < mailbox_.size(); ++peer) {
    alarm = inspect_transfers(now, *transfers, peer);
  }
  return alarm ? alarm : inspect_transfers(now, *transfers, any_source);
}

std::optional<Watch::Alarm> Watch::inspect_collective(Clock::time_point now) {
  Post& post = mailbox_.post();
  if (!post.history.in_call()) return std::nullopt;
  const int waits_for = operation_.waits_for();
  post.waits_for = waits_for;
  post.waits_in = post.history.started();
  const auto stall = stall_.length(collective_steps(), now);
  if (!stall) return std::nullopt;
  const std::optional<Error> fault = examine({}, waits_for, *stall);
  if (!fault) return std::nullopt;
  return Alarm{*fault, nobody, collective_steps(), waits_for};
}

std::optional<Watch::Alarm> Watch::inspect_transfers(Clock::time_point now, Transfers& transfers,
                                                     int peer) {
  std::optional<Error> fault;
  if (const auto pending = transfers.pending_on(peer)) {
    const auto stall = transfers.stall_with(peer).length(transfers.steps_with(peer), now);
    if (!stall) return std::nullopt;
    fault = examine(pending, peer, *stall);
  } else if (const auto from_any = transfers.pending_on(any_source)) {
    // Without a connection, its death would go unnoticed.
    if (mailbox_.post_of(peer) == nullptr) mailbox_.ask(peer);
    fault = Diagnosis(mailbox_, from_any).find_casualty(peer);
  }
  if (!fault) return std::nullopt;
  return Alarm{*fault, peer, transfers.steps_with(peer)};
}

std::optional<Error> Watch::examine(std::optional<Transfers::Pending> transfer, int awaited,
                                    Clock::duration stall) {
  // The message of a timeout tells of every member.
  const bool asks_all = awaited == any_source || stall > timeout_ - std::chrono::milliseconds(200);
  for (int rank = 0; rank < mailbox_.size(); ++rank) {
    if (asks_all || rank == awaited) mailbox_.ask(rank);
  }
  const Diagnosis diagnosis(mailbox_, transfer, awaited);
  if (auto fault = diagnosis.find_fault()) return fault;
  return stall > timeout_ ? std::optional(diagnosis.timeout(timeout_)) : std::nullopt;
}

bool Watch::still_holds(const Alarm& alarm, const Transfers* transfers) const {
  if (alarm.peer != nobody)
    return transfers->busy() && transfers->steps_with(alarm.peer) == alarm.steps;
  return collective_steps() == alarm.steps && operation_.waits_for() == alarm.waits_for;
}

}  // namespace shoal::detail
