#include "transport/net/retired_groups.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace shoal::detail {
namespace {

constexpr std::size_t max_recent_groups = 1024;

}  // namespace

RetiredGroups::Notice RetiredGroups::add(const ControlBlock& control_block,
                                         std::vector<int> members, std::vector<SentCounts> sent) {
  auto details = std::make_unique<RecentDetails>(
      RecentDetails{snapshot_of(control_block), control_block.name.data()});
  const StatusSnapshot& snapshot = details->snapshot;
  groups_[control_block.id] = {snapshot.order,    snapshot.started,   snapshot.finished,
                               std::move(sent),   std::move(members), false,
                               std::move(details)};
  recent_.push_back(control_block.id);
  if (recent_.size() <= max_recent_groups) return {};
  const std::uint64_t oldest = recent_.front();
  recent_.pop_front();
  Notice notice = summarise(oldest);
  if (groups_.size() >= next_sweep_) forget_ended_members();
  return notice;
}

RetiredGroups::Notice RetiredGroups::summarise(std::uint64_t group) {
  RetiredGroup& record = groups_.at(group);
  record.details.reset();
  std::erase_if(record.awaited, [&](int peer) { return connections_.has_ended(peer); });
  // Keeping the summary for good costs less than dialling each of many members.
  const auto is_unconnected = [&](int peer) { return !connections_.is_connected(peer); };
  if (record.awaited.size() > max_dials_per_notice)
    record.has_unnotified_members = std::erase_if(record.awaited, is_unconnected) != 0;
  record.awaited.shrink_to_fit();
  Notice notice{group, record.awaited};
  if (!record.is_needed()) groups_.erase(group);
  return notice;
}

void RetiredGroups::forget_ended_members() {
  for (auto& [group, record] : groups_)
    std::erase_if(record.awaited, [&](int peer) { return connections_.has_ended(peer); });
  std::erase_if(groups_, [](const auto& each) { return !each.second.is_needed(); });
  next_sweep_ = 2 * groups_.size();
}

StatusSnapshot RetiredGroups::snapshot_for(std::uint64_t group, int peer) const {
  const RetiredGroup& record = groups_.at(group);
  StatusSnapshot snapshot{};
  if (record.details) {
    snapshot = record.details->snapshot;
  } else {
    snapshot.order = record.order;
    snapshot.started = record.started;
    snapshot.finished = record.finished;
    snapshot.calls.fill(CallLog::unknown_call);
    snapshot.waits_for = no_peer;
    snapshot.retired = 1;
  }
  for (const SentCounts& sent : record.sent) {
    if (sent.peer == peer) snapshot.messages_sent = sent.messages;
  }
  return snapshot;
}

void RetiredGroups::note_retired_by(std::uint64_t group, int peer) {
  RetiredGroup& record = groups_.at(group);
  std::erase(record.awaited, peer);
  if (!record.is_needed()) groups_.erase(group);
}

// Ranks whose mismatched calls had nothing to wait for may all destroy a group while their messages
// are in flight. A successful call took every message that it expected, so this one is a mismatch.
std::optional<std::string> RetiredGroups::explain_message(std::uint64_t group, int peer,
                                                          Signature theirs) {
  RecentDetails* const details = groups_.at(group).details.get();
  if (details == nullptr || details->warned) return std::nullopt;
  const StatusSnapshot& own = details->snapshot;
  if (is_point_to_point(theirs.collective()) || own.failure_code != 0) return std::nullopt;
  for (std::uint64_t age = 0; age < std::min(own.started, CallLog::depth); ++age) {
    const std::uint64_t number = own.started - age;
    const Signature ours = own.calls.at(number % CallLog::depth);
    if (ours == CallLog::unknown_call || ours.sequence_hash() != theirs.sequence_hash()) continue;
    details->warned = true;
    return fmt::format(
        "{} #{} on \"{}\": rank {} of the job called {} with {}, but this rank passed {}. Every "
        "rank must make the same call.",
        to_string(ours.collective()), number, details->name, peer, to_string(theirs.collective()),
        theirs.arguments(), ours.arguments());
  }
  return std::nullopt;
}

}  // namespace shoal::detail
