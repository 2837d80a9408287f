// A job's status as text. The findings come first, and ranks that are alike share a line.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/text.hpp"
#include "comm/status.hpp"
#include "engine/diagnose/report.hpp"
#include "shoal/call.hpp"
#include "support/printable.hpp"

namespace shoal::detail {
namespace {

// Longer lists are cut or summed up, so that a large job fits a screen.
constexpr std::size_t max_lines = 8;
constexpr std::size_t max_phrase = 72;

std::string short_phrase(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  std::string text = rank_phrase(ranks);
  if (text.size() <= max_phrase) return text;
  return fmt::format("{}, ... ({} in all)", text.substr(0, text.rfind(',', max_phrase)),
                     ranks.size());
}

std::string quoted_name(const GroupReport& group) { return '"' + printable(group.any->name) + '"'; }

std::string describe_bytes(std::uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  const char* prefix = "KMGTPE";
  for (; bytes >= 1024 * 1024; bytes /= 1024) ++prefix;
  return fmt::format("{:.1f} {}iB", static_cast<double>(bytes) / 1024, *prefix);
}

// As "3 to 5", or "3" if the values read alike.
template <class Describe>
std::string describe_span(const std::vector<std::uint64_t>& values, Describe describe) {
  const std::string least = describe(std::ranges::min(values));
  const std::string most = describe(std::ranges::max(values));
  return least == most ? least : least + " to " + most;
}

std::string describe_count(std::uint64_t count) { return std::to_string(count); }
std::string describe_ns(std::uint64_t ns) {
  return describe_duration(std::chrono::nanoseconds(ns));
}

// Puts ranks that have the same words on one line, in the order of their lowest ranks.
class FoldedLines {
 public:
  struct Line {
    std::string words;
    std::vector<int> ranks;
  };

  void add(const std::string& words, int rank) { ranks_[words].push_back(rank); }
  std::size_t size() const { return ranks_.size(); }
  std::vector<Line> lines() const {
    std::vector<Line> lines;
    for (const auto& [words, ranks] : ranks_) lines.push_back({words, ranks});
    std::ranges::sort(lines, {}, [](const Line& line) { return std::ranges::min(line.ranks); });
    return lines;
  }

 private:
  std::map<std::string, std::vector<int>> ranks_;
};

std::string cut_lines(const std::vector<std::string>& lines) {
  std::string text;
  for (std::size_t index = 0; index < std::min(lines.size(), max_lines); ++index)
    text += lines[index];
  if (lines.size() > max_lines)
    text += fmt::format("  ... and {} more, which --json shows\n", lines.size() - max_lines);
  return text;
}

std::string describe_places(const JobReport& job, const std::vector<int>& ranks) {
  std::set<int> hosts;
  std::set<int> pids;
  for (const int rank : ranks) {
    hosts.insert(job.hosts[rank]);
    pids.insert(job.ranks[rank].pid);
  }
  if (hosts.size() > 1) return fmt::format(" (on {} hosts)", hosts.size());
  if (pids.contains(0)) return "";
  const std::string host = printable(job.ranks[ranks.front()].host_name);
  if (pids.size() > max_lines) return fmt::format(" (on {})", host);
  return fmt::format(" (process{} {} on {})", pids.size() == 1 ? "" : "es",
                     ranges_of(std::vector(pids.begin(), pids.end())), host);
}

std::string_view describe_state(RankState state) {
  switch (state) {
    case RankState::silent: return "no answer";
    case RankState::starting: return "yet to join";
    case RankState::left: return "left the job";
    case RankState::unreachable: return "unreachable, and given up for dead";
    default: return name_of(state);
  }
}

std::string describe_ranks(const JobReport& job) {
  const int hosts = std::ranges::max(job.hosts) + 1;
  std::map<std::pair<RankState, int>, std::vector<int>> alike;
  for (const RankReport& rank : job.ranks)
    alike[{rank.state, hosts > static_cast<int>(max_lines) ? 0 : job.hosts[rank.rank]}].push_back(
        rank.rank);
  std::string text =
      fmt::format("A job of {} rank{}{}.\n", job.ranks.size(), job.ranks.size() == 1 ? "" : "s",
                  hosts > 1 ? fmt::format(" on {} hosts", hosts) : "");
  for (const auto& [key, ranks] : alike) {
    text += fmt::format("  {}{}: {}\n", short_phrase(ranks), describe_places(job, ranks),
                        describe_state(key.first));
  }
  const auto has = [&](RankState state) {
    return std::ranges::count(job.ranks, state, &RankReport::state) != 0;
  };
  if (has(RankState::silent) && !has(RankState::running))
    text +=
        "  No rank on this host is running, so other hosts cannot be asked. Try one of those.\n";
  return text;
}

std::string describe_findings(const JobStatus& status) {
  std::string text;
  const auto& [awaited, deadlock] = status.waits;
  if (!deadlock.empty())
    text += fmt::format("Deadlock: {} wait for each other.\n", short_phrase(deadlock));
  text += awaited.empty() ? "No rank is awaited.\n"
                          : fmt::format("Awaited: {}{}.\n", short_phrase(awaited),
                                        describe_places(status.report, awaited));
  FoldedLines folded;
  std::vector<std::string> lines;
  for (const JobStraggler& each : status.stragglers) {
    if (each.delayed_in == nullptr) {
      lines.push_back(fmt::format("Straggler in {}: rank {} {}.\n", quoted_name(*each.group),
                                  each.rank, describe_lateness(each.straggler)));
    } else {
      folded.add(fmt::format("rank {} in {}", each.delayed_by, quoted_name(*each.delayed_in)),
                 each.rank);
    }
  }
  for (const auto& [cause, ranks] : folded.lines())
    lines.push_back(fmt::format("Late in other groups after waiting for {}: {}.\n", cause,
                                short_phrase(ranks)));
  return text + cut_lines(lines);
}

std::string describe_collective(Signature signature, std::uint64_t number) {
  if (signature == CallLog::unknown_call) return fmt::format("call #{}", number);
  return with_arguments(collective_title(signature, number), signature);
}

std::string describe_member(const JobReport& job, const GroupReport& group, int rank) {
  const RankReport& owner = job.ranks[group.job_rank(rank)];
  const MemberReport* member = group.members[rank];
  if (member == nullptr)
    return std::string(owner.is_present() ? "has not created this communicator"
                                          : describe_state(owner.state));
  const MemberReport::Progress& progress = member->progress;
  const MemberWaits waits = waits_of(job, group, rank);
  std::string text;
  const auto add = [&](std::string_view clause, const std::vector<int>& awaited = {}) {
    text += fmt::format("{}{}{}", text.empty() ? "" : "; ", clause,
                        awaited.empty() ? "" : ", waiting for " + short_phrase(awaited));
  };
  const auto transfer = [&](Signature signature, int peer) {
    return with_arguments(
        transfer_title(signature, peer == any_source ? peer : group.job_rank(peer)), signature);
  };
  if (owner.state != RankState::running) add(describe_state(owner.state));
  if (!member->is_working()) add(progress.failed != 0 ? "failed" : "destroyed its communicator");
  if (member->in_collective())
    add("in " + describe_collective(progress.current, progress.started), waits.collective);
  if (progress.open_transfer_peer != no_peer)
    add("in " + transfer(progress.open_transfer, progress.open_transfer_peer), waits.transfer);
  if (text.empty()) add("in no call of this group");
  if (progress.finished > 0)
    add("last finished " + describe_collective(progress.last, progress.finished));
  if (progress.last_transfer_peer != no_peer)
    add("last transfer was " + transfer(progress.last_transfer, progress.last_transfer_peer));
  return text;
}

bool is_stalled(const JobReport& job, const GroupReport& group, int rank) {
  if (group.members[rank] == nullptr) return false;
  const MemberWaits waits = waits_of(job, group, rank);
  return !waits.collective.empty() || !waits.transfer.empty();
}

std::string describe_totals(const JobReport& job, const GroupReport& group) {
  std::vector<std::uint64_t> calls;
  std::vector<std::uint64_t> bytes;
  std::vector<std::uint64_t> waited_ns;
  std::uint64_t stall_us = 0;
  for (int rank = 0; rank < group.size(); ++rank) {
    const MemberReport* member = group.members[rank];
    if (member == nullptr) continue;
    calls.push_back(member->progress.started + member->progress.transfers);
    bytes.push_back(member->progress.bytes);
    waited_ns.push_back(0);
    for (const std::uint64_t each : member->waited_ns) waited_ns.back() += each;
    if (is_stalled(job, group, rank)) stall_us = std::max(stall_us, member->progress.stall_us);
  }
  return fmt::format("{}, {} rank{}{}. For each rank: {} call{}, {}, {} of waiting.\n",
                     quoted_name(group), group.size(), group.size() == 1 ? "" : "s",
                     stall_us != 0 ? ", stalled for " + describe_ns(1000 * stall_us) : "",
                     describe_span(calls, describe_count),
                     std::ranges::count(calls, 1) == std::ssize(calls) ? "" : "s",
                     describe_span(bytes, describe_bytes), describe_span(waited_ns, describe_ns));
}

std::string describe_group(const JobStatus& status, const GroupReport& group) {
  const JobReport& job = status.report;
  FoldedLines all;
  FoldedLines notable;
  std::vector<int> others;
  std::vector<std::uint64_t> numbers;
  std::string failure;
  for (int rank = 0; rank < group.size(); ++rank) {
    const int job_rank = group.job_rank(rank);
    const MemberReport* member = group.members[rank];
    const std::string words = describe_member(job, group, rank);
    all.add(words, job_rank);
    if (member == nullptr || job.ranks[job_rank].state != RankState::running ||
        std::ranges::binary_search(status.waits.awaited, job_rank)) {
      notable.add(words, job_rank);
    } else {
      others.push_back(job_rank);
      numbers.push_back(member->progress.started);
    }
    if (member != nullptr && failure.empty()) failure = member->failure;
  }
  // The ranks of a busy group are each at another call, or wait for another neighbour.
  const bool sums_up = all.size() > max_lines && !others.empty();
  std::vector<std::string> lines;
  for (const auto& [words, ranks] : (sums_up ? notable : all).lines())
    lines.push_back(fmt::format("  {}: {}\n", short_phrase(ranks), words));
  std::string text = describe_totals(job, group) + cut_lines(lines);
  if (sums_up)
    text += fmt::format("  {}: at collective #{}\n", short_phrase(others),
                        describe_span(numbers, describe_count));
  // A timeout's further lines only repeat the above.
  if (!failure.empty())
    text += fmt::format("  Error: {}\n", printable(failure.substr(0, failure.find("\n  "))));
  return text;
}

// Groups that wait for an awaited rank come first, then those that have stalled or failed.
int urgency_of(const JobStatus& status, const GroupReport& group) {
  bool is_troubled = false;
  bool has_awaited = false;
  for (int rank = 0; rank < group.size(); ++rank) {
    const MemberReport* member = group.members[rank];
    is_troubled |= is_stalled(status.report, group, rank) ||
                   (member != nullptr && member->progress.failed != 0);
    has_awaited |= std::ranges::binary_search(status.waits.awaited, group.job_rank(rank));
  }
  return is_troubled ? (has_awaited ? 2 : 1) : 0;
}

}  // namespace

std::string_view name_of(RankState state) {
  constexpr std::array names{"silent", "starting", "running",    "stopped",
                             "left",   "died",     "unreachable"};
  return names.at(static_cast<std::size_t>(state));
}

std::string status_as_text(const JobStatus& status) {
  std::multimap<int, const GroupReport*, std::greater<>> by_urgency;
  for (const GroupReport* group : status.groups)
    by_urgency.emplace(urgency_of(status, *group), group);
  std::string text = describe_ranks(status.report) + describe_findings(status);
  std::size_t shown = 0;
  for (const auto& [urgency, group] : by_urgency) {
    if (shown == max_lines) break;
    text += (shown++ == 0 ? "\n" : "") + describe_group(status, *group);
  }
  if (shown < by_urgency.size())
    text += fmt::format("... and {} more of its groups, which --json shows.\n",
                        by_urgency.size() - shown);
  return text;
}

}  // namespace shoal::detail
