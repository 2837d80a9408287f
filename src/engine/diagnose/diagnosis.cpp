#include "engine/diagnose/diagnosis.hpp"

#include <algorithm>
#include <map>
#include <thread>

#include "algorithms/registry.hpp"
#include "base/text.hpp"
#include "engine/diagnose/report.hpp"

namespace shoal::detail {
namespace {

std::string what_was_passed(Signature signature, Signature other) {
  const std::string arguments = signature.arguments();
  if (signature.name() == other.name()) return "passed " + arguments;
  return fmt::format("called {}{}{}", signature.name(), arguments.empty() ? "" : " with ",
                     arguments);
}

}  // namespace

std::string Diagnosis::name_of(int rank) const {
  const int world_rank = transport_.world_rank(rank);
  if (world_rank == rank) return fmt::format("rank {}", rank);
  return fmt::format("rank {} (rank {} of the job)", rank, world_rank);
}

std::string Diagnosis::title() const {
  std::string group = fmt::format("\"{}\"", transport_.name());
  if (transfer_) return transfer_title(transfer_->signature, transfer_->peer) + " on " + group;
  if (!in_collective()) return group;
  const std::uint64_t number = call_log_.started();
  return collective_title(*call_log_.call(number), number) + " on " + group;
}

bool Diagnosis::has_failed(int rank) const {
  const ControlBlock* block = transport_.control_block_of(rank);
  return block != nullptr && block->failed();
}

bool Diagnosis::has_destroyed(int rank) const {
  const ControlBlock* block = transport_.control_block_of(rank);
  return block != nullptr && block->retired;
}

bool Diagnosis::has_closed(int rank) const {
  return liveness_of(rank) == Liveness::left || has_destroyed(rank);
}

bool Diagnosis::has_gone(int rank) const {
  return has_closed(rank) || liveness_of(rank) == Liveness::died || has_failed(rank);
}

// Whether the call needs a rank that has gone. A receive from any source needs only the last to go.
bool Diagnosis::is_needed(int rank) const {
  if (!transfer_) {
    // A remote rank's snapshot may be stale unless it shows the end. If the call needs that rank,
    // then some member waits for it directly, and fails.
    if (transport_.is_remote(rank) && !has_destroyed(rank) && !has_failed(rank)) {
      return rank == awaited_ || went_before_the_barrier(rank);
    }
    const ControlBlock* block = transport_.control_block_of(rank);
    return block == nullptr || block->call_log.finished() < call_log_.started();
  }
  if (transfer_->peer != any_source) return transfer_->peer == rank;
  for (int other = 0; other < transport_.size(); ++other) {
    if (other != transport_.rank() && !has_closed(other)) return false;
  }
  return true;
}

// No rank leaves a barrier before all have entered. This matters in `shrink`, where the ranks that
// saw `rank` go have made another group, and so will never wait for it in this one.
bool Diagnosis::went_before_the_barrier(int rank) const {
  if (awaited_ < 0 || !in_collective()) return false;
  if (call_log_.call(call_log_.started())->collective() != Collective::barrier) return false;
  if (!transport_.is_remote(awaited_)) return transport_.control_block_of(awaited_) == nullptr;
  return transport_.net()->was_absent_after(transport_.id(), transport_.world_rank(awaited_),
                                            transport_.world_rank(rank));
}

Error Diagnosis::death_of(int rank) const {
  return error(ErrorCode::peer_died, "{} died: {}. The survivors can go on with shrink().",
               name_of(rank), transport_.cause_of_death(rank));
}

std::optional<Error> Diagnosis::find_death() const {
  for (int rank = 0; rank < transport_.size(); ++rank) {
    if (liveness_of(rank) != Liveness::died || !is_needed(rank)) continue;
    // A rank that failed first probably died of that, and its error names the true cause.
    if (!has_failed(rank) && !has_destroyed(rank)) return death_of(rank);
  }
  return std::nullopt;
}

std::optional<Error> Diagnosis::find_peer_error(int rank) const {
  const bool died = liveness_of(rank) == Liveness::died;
  if (has_failed(rank)) return transport_.control_block_of(rank)->failure();
  if (died && !has_destroyed(rank)) return death_of(rank);
  return std::nullopt;
}

// A failed peer's error is repeated word for word, so that all ranks name the first cause.
std::optional<Error> Diagnosis::find_failure() const {
  for (int rank = 0; rank < transport_.size(); ++rank) {
    if (!has_failed(rank)) continue;
    if (transfer_ || is_needed(rank)) return transport_.control_block_of(rank)->failure();
  }
  return std::nullopt;
}

std::optional<Error> Diagnosis::find_order_mismatch() const {
  for (int rank = 0; rank < transport_.size(); ++rank) {
    const ControlBlock* block = transport_.control_block_of(rank);
    if (block == nullptr || block->order == transport_.control_block().order) continue;
    return error(ErrorCode::mismatch,
                 "ranks {} and {} of the job listed the members in different orders.",
                 transport_.world_rank(rank), transport_.world_rank(transport_.rank()));
  }
  return std::nullopt;
}

std::optional<Error> Diagnosis::find_departure() const {
  for (int rank = 0; rank < transport_.size(); ++rank) {
    if (!has_closed(rank) || !is_needed(rank)) continue;
    std::string cause =
        fmt::format("{} left: it exited or destroyed its communicator while {} was waiting for it.",
                    name_of(rank), own_name());
    // It may have left because of a death that it met in another group.
    for (int other = 0; other < transport_.segment().ranks(); ++other) {
      if (transport_.segment().liveness_of(other) != Liveness::died) continue;
      cause += fmt::format(" Before that, rank {} of the job died.", other);
      break;
    }
    return error(ErrorCode::peer_left, "{}", cause);
  }
  return std::nullopt;
}

Error Diagnosis::mismatch(std::uint64_t number, int peer, Signature theirs, Signature ours) const {
  const std::string head =
      fmt::format("{} on \"{}\": ", collective_title(ours, number), transport_.name());
  const int rank = transport_.rank();
  // An empty part of an uneven all-to-all has no type, so only its count can differ.
  const bool only_counts_differ = ours.collective() == Collective::all_to_all_v &&
                                  theirs.name() == ours.name() &&
                                  (theirs.count() == 0 || ours.count() == 0);
  const std::string their_call = what_was_passed(theirs, ours);
  const std::string our_call = what_was_passed(ours, theirs);
  std::string cause;
  if (theirs.sequence_hash() != ours.sequence_hash()) {
    cause = fmt::format(
        "{} and {} differed in an earlier call, or listed the members in different orders, or "
        "gave this call different tags, as when one rank alone reads a DistTensor. Every rank must "
        "make the same calls.",
        name_of(peer), name_of(rank));
  } else if (their_call != our_call && !only_counts_differ) {
    cause = fmt::format("{} {}, but {} {}. Every rank must make the same call.", name_of(peer),
                        their_call, name_of(rank), our_call);
  } else if (theirs.count() != ours.count()) {
    cause = fmt::format(
        "{0} sends {1} x {2} to {3}, which expects {4} x {2}. The two ends of each "
        "part must give the same count.",
        name_of(peer), theirs.count(), to_string((ours.count() != 0 ? ours : theirs).type()),
        name_of(rank), ours.count());
  } else if (ours.is_routed()) {
    cause = fmt::format(
        "only one of {} and {} is in the reproducible mode. Every rank must have the same "
        "SHOAL_REPRODUCIBLE and options.",
        name_of(peer), name_of(rank));
  } else {
    const auto algorithms = algorithms_for(ours.collective());
    cause = fmt::format(
        "{} uses the {} algorithm, but {} uses {}. Every rank must have the same "
        "SHOAL_ALGORITHM, SHOAL_REPRODUCIBLE, SHOAL_COSTS and options.",
        name_of(peer), algorithms[theirs.algorithm()].name(), name_of(rank),
        algorithms[ours.algorithm()].name());
  }
  return {ErrorCode::mismatch, head + cause};
}

// The earliest recent collective on which some member differs from us.
std::optional<Error> Diagnosis::find_mismatch() const {
  const std::uint64_t last = call_log_.started();
  for (std::uint64_t number = last - std::min(last, CallLog::depth) + 1; number <= last; ++number) {
    const auto ours = call_log_.call(number);
    for (int rank = 0; ours && rank < transport_.size(); ++rank) {
      const ControlBlock* block = transport_.control_block_of(rank);
      const auto theirs = block != nullptr ? block->call_log.call(number) : std::nullopt;
      if (theirs && *theirs != *ours) return mismatch(number, rank, *theirs, *ours);
    }
  }
  return std::nullopt;
}

std::optional<Error> Diagnosis::find_fault() const {
  // Read first: a peer that has finished our call has also recorded it.
  const ControlBlock* awaited = awaited_ < 0 ? nullptr : transport_.control_block_of(awaited_);
  const bool passed_us = awaited != nullptr && awaited->call_log.finished() >= call_log_.started();
  // Causes before their consequences: ranks fail, and then leave, because another has died.
  for (const auto find :
       {&Diagnosis::find_order_mismatch, &Diagnosis::find_mismatch, &Diagnosis::find_death,
        &Diagnosis::find_failure, &Diagnosis::find_departure}) {
    if (auto fault = (this->*find)()) return fault;
  }
  if (!in_collective() || !passed_us) return std::nullopt;
  return error(ErrorCode::mismatch,
               "{} made another call in its place, and now {}. Every rank must make the same call.",
               name_of(awaited_), describe_progress(awaited, liveness_of(awaited_)));
}

Error Diagnosis::explain(const SignatureMismatch& differing) const {
  const auto [peer, theirs, ours] = differing;
  if (is_point_to_point(ours.collective())) {
    return {ErrorCode::mismatch,
            fmt::format("{} on \"{}\": {} sent {}, but {} expects {}. A receive must have the "
                        "sender's type and count.",
                        transfer_title(ours, peer), transport_.name(), name_of(peer),
                        theirs.arguments(), own_name(), ours.arguments())};
  }
  if (auto earliest = find_mismatch()) return *earliest;
  if (theirs.sequence_hash() != ours.sequence_hash()) {
    if (auto earlier = find_call_by_hash(peer, theirs)) return *earlier;
    if (auto earlier = probe_for_mismatch(peer)) return *earlier;
  }
  return mismatch(call_log_.started(), peer, theirs, ours);
}

// Only the peer's call log can reveal a call in which nothing passed between us.
std::optional<Error> Diagnosis::probe_for_mismatch(int peer) const {
  // The peer may be stopped, and the caller should hear of the mismatch within a second.
  const Clock::time_point limit = Clock::now() + std::chrono::milliseconds(400);
  while (transport_.is_remote(peer)) {
    const bool last_poll = liveness_of(peer) != Liveness::alive || Clock::now() > limit;
    transport_.net()->poll();
    transport_.refresh_snapshots();
    if (auto fault = find_order_mismatch()) return fault;
    if (auto fault = find_mismatch()) return fault;
    if (last_poll) break;
    transport_.ask(peer);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return std::nullopt;
}

// A message's sequence hash tells in which of our recent calls it should have been received.
std::optional<Error> Diagnosis::find_call_by_hash(int peer, Signature theirs) const {
  for (std::uint64_t number = call_log_.started(); const auto ours = call_log_.call(number);
       --number) {
    if (ours->sequence_hash() == theirs.sequence_hash())
      return mismatch(number, peer, theirs, *ours);
  }
  return std::nullopt;
}

std::optional<Error> Diagnosis::find_unseen_mismatch() const {
  if (auto found = find_mismatch()) return found;
  if (transport_.net() != nullptr) transport_.net()->poll();
  for (int rank = 0; rank < transport_.size(); ++rank) {
    if (!transport_.is_remote(rank)) continue;
    const auto theirs =
        transport_.net()->messages().unread(transport_.id(), transport_.world_rank(rank));
    if (auto found = theirs ? find_call_by_hash(rank, *theirs) : std::nullopt) return found;
  }
  for (int rank = 0; rank < transport_.size(); ++rank) {
    if (!has_failed(rank)) continue;
    const ControlBlock& block = *transport_.control_block_of(rank);
    if (block.failure_code == ErrorCode::mismatch) return block.failure();
  }
  return std::nullopt;
}

Error Diagnosis::explain_peer_failure() const {
  if (auto fault = find_order_mismatch()) return *fault;
  for (int rank = 0; rank < transport_.size(); ++rank) {
    if (auto fault = find_peer_error(rank)) return *fault;
  }
  return error(ErrorCode::aborted, "a rank took back the buffer that it was sending.");
}

Error Diagnosis::timeout(Seconds limit) const {
  std::string text =
      fmt::format("{}: {} timed out after {:g} s", title(), own_name(), limit.count());
  if (awaited_ >= 0) text += ", waiting for " + name_of(awaited_);
  std::map<std::string, std::vector<int>> ranks_at;
  for (int rank = 0; rank < transport_.size(); ++rank) {
    const ControlBlock* block = transport_.control_block_of(rank);
    const bool unknown =
        block == nullptr && transport_.is_remote(rank) && liveness_of(rank) == Liveness::alive;
    ranks_at[describe_progress(block, liveness_of(rank)) + (unknown ? ", or does not answer" : "")]
        .push_back(rank);
  }
  // Ranks that are in no call come first: they are the likely cause, and a control block truncates
  // a long message.
  std::vector<std::pair<std::string, std::vector<int>>> lines(ranks_at.begin(), ranks_at.end());
  std::ranges::sort(lines, {}, [](const auto& line) {
    return std::pair(line.first.starts_with("is in ") && !line.first.starts_with("is in no"),
                     line.second);
  });
  text += ".";
  for (const auto& [progress, ranks] : lines) {
    text += fmt::format("\n  {} {} {}.", ranks.size() == 1 ? "rank" : "each of ranks",
                        ranges_of(ranks), progress);
  }
  return {ErrorCode::timeout, text};
}

}  // namespace shoal::detail
