#include "engine/diagnose/hang_detector.hpp"

#include "engine/diagnose/diagnosis.hpp"

namespace shoal::detail {
namespace {

// One Ctrl-C reaches ranks at different points. They get this long to agree on their next call.
constexpr std::chrono::seconds interrupt_grace(2);

}  // namespace

HangDetector::StallPoint HangDetector::collective_point() const {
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
  ControlBlock& block = transport_.control_block();
  if (!block.call_log.in_call()) return std::nullopt;
  const StallPoint point = collective_point();
  block.waits_for = point.waits_for;
  block.waits_in = block.call_log.started();
  const auto stall = stall_.length(point.steps, now);
  if (!stall) return std::nullopt;
  if (point.waits_for >= 0) transport_.ask(point.waits_for);
  std::optional<Error> fault = Diagnosis(transport_, {}, point.waits_for).find_fault();
  if (!fault) fault = check_timeout({}, point.waits_for, *stall);
  return fault ? std::optional(StallReport{*fault, point}) : std::nullopt;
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
    peer == any_source ? probe_all() : transport_.ask(peer);
    fault = Diagnosis(transport_, pending, peer).find_fault();
  } else if (const auto from_any = p2p.pending_on(any_source)) {
    // Probing makes a connection, without which the peer's death would go unnoticed.
    if (transport_.control_block_of(peer) == nullptr) transport_.ask(peer);
    fault = Diagnosis(transport_, from_any).find_peer_error(peer);
  }
  return fault ? std::optional(StallReport{*fault, {peer, p2p.steps_with(peer)}}) : std::nullopt;
}

std::optional<HangDetector::StallReport> HangDetector::find_timeout(Clock::time_point now,
                                                                    PointToPoint& p2p,
                                                                    PointToPoint::Pending transfer,
                                                                    Clock::duration waited) {
  const StallPoint point{transfer.peer, p2p.steps_with(transfer.peer)};
  const auto stall = p2p.stall_with(transfer.peer).length(point.steps, now);
  if (!stall) return std::nullopt;
  const auto timeout = check_timeout(transfer, transfer.peer, std::min(*stall, waited));
  return timeout ? std::optional(StallReport{*timeout, point}) : std::nullopt;
}

std::optional<Error> HangDetector::find_timeout_in_queue(Clock::time_point now,
                                                         Clock::duration waited) {
  const auto stall = stall_.length(collective_point().steps, now);
  if (!stall || std::min(*stall, waited) <= timeout_) return std::nullopt;
  const Diagnosis diagnosis(transport_);
  return diagnosis.error(
      ErrorCode::timeout,
      "{} timed out after {:g} s, behind an earlier collective that its stream has not reached. A "
      "communicator's collectives run in the order in which they were made.",
      diagnosis.own_name(), timeout_.count());
}

std::optional<Error> HangDetector::check_timeout(std::optional<PointToPoint::Pending> transfer,
                                                 int awaited, Clock::duration stall) {
  // A timeout's message describes every member, so fetch their state shortly before it.
  if (stall > timeout_ - std::chrono::milliseconds(200)) probe_all();
  if (stall <= timeout_) return std::nullopt;
  return Diagnosis(transport_, transfer, awaited).timeout(timeout_);
}

void HangDetector::probe_all() {
  for (int rank = 0; rank < transport_.size(); ++rank) transport_.ask(rank);
}

void HangDetector::find_blocking_peers(Clock::time_point now, std::vector<BlockingPeer>& found) {
  const CallLog& call_log = transport_.control_block().call_log;
  const StallPoint point = collective_point();
  if (!call_log.in_call() || point.waits_for < 0) return;
  const auto is_idle = [&](int rank) {
    const ControlBlock* block = transport_.control_block_of(rank);
    return block == nullptr ||
           (!block->call_log.in_call() && block->call_log.started() < call_log.started());
  };
  if (is_idle(point.waits_for)) return observe(now, point.waits_for, point, found);
  // The awaited rank has made the call. If it is tearing down, it will not look for who blocks that
  // call, so we do.
  if (!transport_.teardown_of(point.waits_for).is_teardown()) return;
  probe_all();
  for (int rank = 0; rank < transport_.size(); ++rank) {
    if (is_idle(rank)) observe(now, rank, point, found);
  }
}

void HangDetector::find_blocking_peers(Clock::time_point now, const PointToPoint& p2p, int peer,
                                       std::vector<BlockingPeer>& found) {
  const StallPoint point{peer, p2p.steps_with(peer)};
  if (peer != any_source) return observe(now, peer, point, found);
  for (int rank = 0; rank < transport_.size(); ++rank) {
    // A third rank's message may still come, and let us make the call that this rank waits for.
    const bool may_recover =
        transport_.size() > 2 && transport_.teardown_of(rank).kind == Teardown::Kind::finalizing;
    if (!may_recover) observe(now, rank, point, found);
  }
}

void HangDetector::observe(Clock::time_point now, int rank, const StallPoint& point,
                           std::vector<BlockingPeer>& found) {
  const Teardown notice = transport_.teardown_of(rank);
  if (!notice.is_teardown() || rank == transport_.rank()) return;
  FirstSeen& first = first_seen_[{point.peer, rank}];
  if (first.steps != point.steps || first.notice.kind != notice.kind ||
      first.notice.group != notice.group || first.notice.count != notice.count) {
    first = {point.steps, notice, now};
  }
  const bool has_lasted = notice.kind == Teardown::Kind::interrupted
                              ? now - first.time > interrupt_grace
                              : notice.inspections - first.notice.inspections >= 2;
  if (has_lasted) found.push_back({rank, notice, point});
}

bool HangDetector::is_still_at(const StallPoint& point, const PointToPoint* p2p) const {
  if (point.peer != no_peer) {
    return p2p != nullptr && p2p->has_requests() && p2p->steps_with(point.peer) == point.steps;
  }
  const StallPoint present = collective_point();
  return present.steps == point.steps && present.waits_for == point.waits_for;
}

}  // namespace shoal::detail
