#include "transport/net/retired_groups.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "transport/net/report.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t most_recent = 1024;

}  // namespace

void RetiredGroups::add(const ControlBlock& control_block, std::vector<int> members,
                        std::vector<Sent> sent) {
  auto details =
      std::make_unique<Details>(Details{report_of(control_block), control_block.name.data()});
  const Report& report = details->report;
  groups_[control_block.id] = {report.order,      report.started,     report.finished,
                               std::move(sent),   std::move(members), false,
                               std::move(details)};
  recent_.push_back(control_block.id);
  if (recent_.size() <= most_recent) return;
  const std::uint64_t oldest = recent_.front();
  recent_.pop_front();
  summarise(oldest);
  if (groups_.size() >= next_sweep_) forget_ended_members();
}

void RetiredGroups::summarise(std::uint64_t group) {
  Record& record = groups_.at(group);
  record.details.reset();
  std::erase_if(record.awaited, [&](int peer) { return switchboard_.has_ended(peer); });
  // A summary costs less than a connection to each of many members.
  const auto is_unconnected = [&](int peer) { return !switchboard_.is_connected(peer); };
  if (record.awaited.size() > max_dialled_for_news)
    record.awaits_untold = std::erase_if(record.awaited, is_unconnected) != 0;
  record.awaited.shrink_to_fit();
  for (const int peer : record.awaited) {
    try {
      switchboard_.any_line(peer)->send({.kind = Frame::Kind::retired, .group = group});
    } catch (const Error&) {
      // No descriptor is free, so the summary stays until the member's own frame comes.
    }
  }
  if (!record.is_needed()) groups_.erase(group);
}

void RetiredGroups::forget_ended_members() {
  for (auto& [group, record] : groups_)
    std::erase_if(record.awaited, [&](int peer) { return switchboard_.has_ended(peer); });
  std::erase_if(groups_, [](const auto& each) { return !each.second.is_needed(); });
  next_sweep_ = 2 * groups_.size();
}

Report RetiredGroups::report_for(std::uint64_t group, int peer) const {
  const Record& record = groups_.at(group);
  Report report{};
  if (record.details) {
    report = record.details->report;
  } else {
    report.order = record.order;
    report.started = record.started;
    report.finished = record.finished;
    report.calls.fill(CallLog::forgotten);
    report.waits_for = no_peer;
    report.retired = 1;
  }
  for (const Sent& sent : record.sent) {
    if (sent.peer == peer) report.messages_sent = sent.messages;
  }
  return report;
}

void RetiredGroups::take_in(int peer, const Frame& frame) {
  Record& record = groups_.at(frame.group);
  if (frame.kind == Frame::Kind::data && record.details)
    warn_if_mismatched(*record.details, peer, frame.signature);
  if (frame.kind != Frame::Kind::retired && frame.kind != Frame::Kind::retired_too) return;
  if (Line* line = frame.kind == Frame::Kind::retired ? switchboard_.any_line(peer) : nullptr)
    line->send({.kind = Frame::Kind::retired_too, .group = frame.group});
  std::erase(record.awaited, peer);
  if (!record.is_needed()) groups_.erase(frame.group);
}

// Ranks that had nothing to wait for may all destroy a group while their messages still cross. A
// call that has succeeded took every message that it expected.
void RetiredGroups::warn_if_mismatched(Details& details, int peer, Signature theirs) {
  const Report& own = details.report;
  if (is_point_to_point(theirs.collective()) || own.failure_code != 0) return;
  for (std::uint64_t age = 0; age < std::min(own.started, Report::depth); ++age) {
    const std::uint64_t number = own.started - age;
    const Signature ours = own.calls.at(number % Report::depth);
    if (ours == CallLog::forgotten || ours.sequence_hash() != theirs.sequence_hash()) continue;
    if (std::exchange(details.warned, true)) return;
    warn(fmt::format(
        "{} #{} on \"{}\": rank {} of the job called {} with {}, but this rank passed {}. Every "
        "rank must make the same call.",
        to_string(ours.collective()), number, details.name, peer, to_string(theirs.collective()),
        theirs.arguments(), ours.arguments()));
  }
}

}  // namespace shoal::detail
