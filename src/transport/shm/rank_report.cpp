#include "transport/shm/rank_report.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "base/hash.hpp"
#include "base/wire.hpp"
#include "shoal/call.hpp"

namespace shoal::detail {
namespace {

// A rank may have thousands. Those with an unfinished call are never left out.
constexpr std::size_t max_idle_groups = 256;

bool is_stopped(int pid) {
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line);
  // The state follows the program's name, which may hold any character.
  const std::size_t state = line.rfind(") ") + 2;
  return state < line.size() && (line[state] == 'T' || line[state] == 't');
}

RankState state_of(const Segment& segment, int rank) {
  const Liveness liveness = segment.liveness_of(rank);
  if (liveness == Liveness::died) return RankState::died;
  if (liveness == Liveness::left) return RankState::left;
  return is_stopped(segment.record(rank).pid) ? RankState::stopped : RankState::running;
}

bool is_consistent(const MemberReport& report, int ranks) {
  const MemberReport::Progress& progress = report.progress;
  const auto is_rank = [&](int rank) { return rank >= 0 && rank < ranks; };
  const auto is_peer = [&](int peer) {
    return peer >= no_peer && peer < std::ssize(report.members);
  };
  const auto is_known = [](CallWait wait) {
    return static_cast<int>(wait.collective) < collective_count;
  };
  return std::ranges::all_of(report.members, is_rank) && is_peer(progress.waits_for) &&
         is_peer(progress.open_transfer_peer) && is_peer(progress.last_transfer_peer) &&
         report.waited_ns.size() == report.members.size() &&
         report.waits.size() <= progress.finished && std::ranges::all_of(report.waits, is_known);
}

MemberReport::Progress progress_of(const ControlBlock& block) {
  MemberReport::Progress progress{};
  progress.id = block.id;
  progress.retired = block.retired ? 1 : 0;
  progress.failed = block.failed() ? 1 : 0;
  // In this order, a rank that is busy never seems to be in a call that it has long finished.
  progress.started = block.call_log.started();
  progress.finished = std::min(block.call_log.finished(), progress.started);
  progress.current = block.call_log.call(progress.started).value_or(CallLog::unknown_call);
  progress.last = block.call_log.call(progress.finished).value_or(CallLog::unknown_call);
  progress.transfers = block.transfers;
  progress.bytes = block.bytes;
  progress.awaits_transfer = block.awaited_transfer.peer != no_peer ? 1 : 0;
  const auto& open =
      progress.awaits_transfer != 0 ? block.awaited_transfer : block.pending_transfer;
  progress.open_transfer_peer = open.peer;
  progress.open_transfer = open.signature.load();
  progress.last_transfer_peer = block.last_transfer.peer;
  progress.last_transfer = block.last_transfer.signature.load();
  const bool has_stalled =
      progress.started > progress.finished && block.waits_in == progress.started;
  progress.waits_for = has_stalled ? block.waits_for.load() : no_peer;
  progress.stall_us = has_stalled || progress.awaits_transfer != 0 ? block.stall_us.load() : 0;
  progress.has_blocked_thread = has_stalled && block.has_blocked_thread ? 1 : 0;
  return progress;
}

// Ranks free and reuse their blocks while this reads them, so every field is checked before use.
std::optional<MemberReport> read_member(const Segment& segment, int rank, std::uint64_t offset) {
  Region& region = segment.region(rank);
  if (!region.holds(offset, sizeof(ControlBlock))) return std::nullopt;
  const ControlBlock& block = *reinterpret_cast<const ControlBlock*>(region.at(offset));
  const int size = block.size;
  if (size < 1 || size > segment.ranks() || !region.holds(offset, ControlBlock::bytes_for(size)))
    return std::nullopt;
  const auto text_of = [](const auto& chars) {
    return std::string(chars.data(), strnlen(chars.data(), chars.size()));
  };
  MemberReport report;
  report.progress = progress_of(block);
  report.name = text_of(block.name);
  if (report.progress.failed != 0) report.failure = text_of(block.failure_text);
  for (const ControlBlock::Member& member : std::span(block.members().data(), size)) {
    report.members.push_back(member.world_rank);
    report.waited_ns.push_back(member.waited_ns);
  }
  for (std::uint64_t number = report.progress.finished; number > 0; --number) {
    const CallWait wait = block.wait_log.at(number);
    // A later call may have overwritten the entry.
    if (number + WaitLog::depth <= block.call_log.started() + 1) break;
    report.waits.push_back(wait);
  }
  std::reverse(report.waits.begin(), report.waits.end());
  if (!is_consistent(report, segment.ranks())) return std::nullopt;
  return report;
}

std::vector<MemberReport> read_groups(const Segment& segment, int rank,
                                      std::optional<std::uint64_t> group) {
  const Directory& directory = segment.record(rank).directory;
  Region& region = segment.region(rank);
  std::vector<MemberReport> groups;
  for (const std::uint64_t offset :
       group ? std::vector{directory.find(region, *group)} : directory.offsets(region)) {
    if (offset == 0) continue;
    auto member = read_member(segment, rank, offset);
    // If the group was destroyed meanwhile, the report may mix its fields with another's.
    if (member && directory.find(region, member->progress.id) == offset)
      groups.push_back(*std::move(member));
  }
  std::ranges::sort(groups, {}, [](const MemberReport& each) {
    return std::pair(each.progress.retired, each.progress.id);
  });
  std::size_t idle = 0;
  std::erase_if(groups, [&](const MemberReport& each) {
    const bool is_busy = each.in_collective() || each.progress.open_transfer_peer != no_peer;
    return !is_busy && ++idle > max_idle_groups;
  });
  return groups;
}

struct ReportWriter {
  template <class T>
  void value(const T& value) {
    bytes += bytes_in(value);
  }
  template <class Items, class Visit>
  void each(const Items& items, Visit visit) {
    value(items.size());
    for (const auto& item : items) visit(item);
  }

  std::string bytes;
};

// Gives zeros once the bytes have run out.
struct ReportReader {
  template <class T>
  void value(T& value) {
    value = from_bytes<T>(bytes);
    bytes.remove_prefix(std::min(sizeof value, bytes.size()));
  }
  template <class Items, class Visit>
  void each(Items& items, Visit visit) {
    std::size_t count = 0;
    for (value(count); count > 0 && !bytes.empty(); --count) {
      items.push_back({});
      visit(items.back());
    }
  }

  std::string_view bytes;
};

// The format, for both writing and reading.
template <class Stream, class Reports>
void visit_reports(Stream& stream, Reports& reports) {
  const auto value = [&](auto& item) { stream.value(item); };
  stream.each(reports, [&](auto& report) {
    value(report.rank);
    value(report.state);
    value(report.pid);
    stream.each(report.host_name, value);
    stream.each(report.groups, [&](auto& member) {
      value(member.progress);
      stream.each(member.name, value);
      stream.each(member.failure, value);
      stream.each(member.members, value);
      stream.each(member.waited_ns, value);
      stream.each(member.waits, [&](auto& wait) {
        value(wait.elapsed_us);
        value(wait.longest_stall_us);
        value(wait.collective);
      });
    });
  });
}

}  // namespace

const MemberReport* RankReport::find(std::uint64_t group) const {
  const auto found =
      std::ranges::find(groups, group, [](const MemberReport& each) { return each.progress.id; });
  return found != groups.end() ? &*found : nullptr;
}

std::vector<RankReport> report_local_ranks(const Segment& segment,
                                           std::optional<std::uint64_t> group) {
  std::array<char, 256> host_name{};
  gethostname(host_name.data(), host_name.size() - 1);
  std::vector<RankReport> reports;
  for (int rank = 0; rank < segment.ranks(); ++rank) {
    if (!segment.is_here(rank)) continue;
    reports.push_back({rank, state_of(segment, rank), segment.record(rank).pid, host_name.data(),
                       read_groups(segment, rank, group)});
  }
  return reports;
}

// A hash comes first, since a reader in shared memory may find the bytes half replaced.
std::string encode_reports(const std::vector<RankReport>& reports) {
  ReportWriter writer;
  visit_reports(writer, reports);
  return std::string(bytes_in(Hash().add(writer.bytes).value())) + writer.bytes;
}

std::vector<RankReport> decode_reports(std::string_view bytes, int ranks) {
  ReportReader reader{bytes};
  std::uint64_t hash = 0;
  reader.value(hash);
  if (hash != Hash().add(reader.bytes).value()) return {};
  std::vector<RankReport> reports;
  visit_reports(reader, reports);
  for (const RankReport& report : reports) {
    if (report.rank < 0 || report.rank >= ranks || report.state > RankState::unreachable) return {};
    for (const MemberReport& member : report.groups) {
      if (!is_consistent(member, ranks)) return {};
    }
  }
  return reports;
}

}  // namespace shoal::detail
