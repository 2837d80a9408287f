#include "engine/diagnose/hang_detector.hpp"

#include <fmt/core.h>

#include "engine/diagnose/diagnosis.hpp"

namespace shoal::detail {
namespace {

// Ranks that one Ctrl-C has reached at different points get this long to meet in their next call.
constexpr std::chrono::seconds interrupt_grace(2);

}  // namespace

HangDetector::Position HangDetector::collective_position() const {
  const CallLog& call_log = transport_.control_block().call_log;
  return {no_peer, runner_.steps_taken() + call_log.started() + call_log.finished(),
          runner_.waits_for()};
}

std::optional<HangDetector::StallReport> HangDetector::inspect(Clock::time_point now,
                                                               PointToPoint* p2p) {
  transport_.refresh_snapshots();
  std::optional<StallReport> report = inspect_collective(now);
  if (p2p == nullptr || !p2p->busy()) return report;
  if (const auto first = p2p->first_pending()) {
    transport_.control_block().pending_transfer.set(first->signature, first->peer);
  }
  for (int peer = 0; !report && peer < transport_.size(); ++peer) {
    report = inspect_transfers(now, *p2p, peer);
  }
  return report ? report : inspect_transfers(now, *p2p, any_source);
}

std::optional<HangDetector::StallReport> HangDetector::inspect_collective(Clock::time_point now) {
  ControlBlock& control_block = transport_.control_block();
  if (!control_block.call_log.in_call()) return std::nullopt;
  const Position position = collective_position();
  control_block.waits_for = position.waits_for;
  control_block.waits_in = control_block.call_log.started();
  const auto stall = stall_.length(position.steps, now);
  if (!stall) return std::nullopt;
  if (position.waits_for >= 0) transport_.ask(position.waits_for);
  std::optional<Error> fault = Diagnosis(transport_, {}, position.waits_for).find_fault();
  if (!fault) fault = check_timeout({}, position.waits_for, *stall);
  return fault ? std::optional(StallReport{*fault, position}) : std::nullopt;
}

std::optional<HangDetector::StallReport> HangDetector::inspect_transfers(Clock::time_point now,
                                                                         PointToPoint& p2p,
                                                                         int peer) {
  if (peer != any_source && p2p.owes(peer)) {
    transport_.ask(peer);
    if (Diagnosis(transport_).has_gone(peer)) p2p.forget(peer);
  }
  std::optional<Error> fault;
  if (const auto pending = p2p.pending_on(peer)) {
    if (!p2p.stall_with(peer).length(p2p.steps_with(peer), now)) return std::nullopt;
    peer == any_source ? ask_all() : transport_.ask(peer);
    fault = Diagnosis(transport_, pending, peer).find_fault();
  } else if (const auto from_any = p2p.pending_on(any_source)) {
    // Without a connection, its death would go unnoticed.
    if (transport_.control_block_of(peer) == nullptr) transport_.ask(peer);
    fault = Diagnosis(transport_, from_any).find_casualty(peer);
  }
  return fault ? std::optional(StallReport{*fault, {peer, p2p.steps_with(peer)}}) : std::nullopt;
}

std::optional<HangDetector::StallReport> HangDetector::find_timeout(Clock::time_point now,
                                                                    PointToPoint& p2p,
                                                                    PointToPoint::Pending transfer,
                                                                    Clock::duration waited) {
  const Position position{transfer.peer, p2p.steps_with(transfer.peer)};
  const auto stall = p2p.stall_with(transfer.peer).length(position.steps, now);
  if (!stall) return std::nullopt;
  const auto timeout = check_timeout(transfer, transfer.peer, std::min(*stall, waited));
  return timeout ? std::optional(StallReport{*timeout, position}) : std::nullopt;
}

std::optional<Error> HangDetector::find_timeout_in_queue(Clock::time_point now,
                                                         Clock::duration waited) {
  const auto stall = stall_.length(collective_position().steps, now);
  if (!stall || std::min(*stall, waited) <= timeout_) return std::nullopt;
  const Diagnosis diagnosis(transport_);
  return diagnosis.error(
      ErrorCode::timeout,
      fmt::format("{} timed out after {:g} s, behind an earlier collective that its stream has not "
                  "reached. A communicator's collectives run in the order in which they were made.",
                  diagnosis.name_of(transport_.rank()), timeout_.count()));
}

std::optional<Error> HangDetector::check_timeout(std::optional<PointToPoint::Pending> transfer,
                                                 int awaited, Clock::duration stall) {
  // The message of a timeout tells of every member.
  if (stall > timeout_ - std::chrono::milliseconds(200)) ask_all();
  if (stall <= timeout_) return std::nullopt;
  return Diagnosis(transport_, transfer, awaited).timeout(timeout_);
}

void HangDetector::ask_all() {
  for (int rank = 0; rank < transport_.size(); ++rank) transport_.ask(rank);
}

void HangDetector::find_obstacles(Clock::time_point now, std::vector<Obstacle>& found) {
  const CallLog& call_log = transport_.control_block().call_log;
  const Position position = collective_position();
  if (!call_log.in_call() || position.waits_for < 0) return;
  const auto is_idle = [&](int rank) {
    const ControlBlock* control_block = transport_.control_block_of(rank);
    return control_block == nullptr || (!control_block->call_log.in_call() &&
                                        control_block->call_log.started() < call_log.started());
  };
  if (is_idle(position.waits_for)) return observe(now, position.waits_for, position, found);
  // It has made the call. If it is tearing down, nobody there asks who holds that call up.
  if (transport_.teardown_of(position.waits_for).kind == Teardown::Kind::none) return;
  ask_all();
  for (int rank = 0; rank < transport_.size(); ++rank) {
    if (is_idle(rank)) observe(now, rank, position, found);
  }
}

void HangDetector::find_obstacles(Clock::time_point now, const PointToPoint& p2p, int peer,
                                  std::vector<Obstacle>& found) {
  const Position position{peer, p2p.steps_with(peer)};
  if (peer != any_source) return observe(now, peer, position, found);
  for (int rank = 0; rank < transport_.size(); ++rank) {
    // Another rank's message may well come, and let us make the call that this one waits for.
    const bool may_recover =
        transport_.size() > 2 && transport_.teardown_of(rank).kind == Teardown::Kind::finalizing;
    if (!may_recover) observe(now, rank, position, found);
  }
}

void HangDetector::observe(Clock::time_point now, int rank, const Position& position,
                           std::vector<Obstacle>& found) {
  const Teardown notice = transport_.teardown_of(rank);
  if (notice.kind == Teardown::Kind::none || rank == transport_.rank()) return;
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

bool HangDetector::stands_at(const Position& position, const PointToPoint* p2p) const {
  if (position.peer != no_peer) {
    return p2p != nullptr && p2p->has_requests() &&
           p2p->steps_with(position.peer) == position.steps;
  }
  const Position present = collective_position();
  return present.steps == position.steps && present.waits_for == position.waits_for;
}

}  // namespace shoal::detail
