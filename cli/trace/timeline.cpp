#include "trace/timeline.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <set>

#include "text.hpp"
#include "trace/perfetto.hpp"

namespace shoal::cli {
namespace {

using trace_format::CallRecord;

// Where unfinished calls end: at the job's last record, or at present if it is running. The present
// is known only on the host whose clock the job's times are on.
std::int64_t end_of_job(const JobTrace& job) {
  std::int64_t end = job.front().header.started;
  bool is_running = false;
  for (const RankTrace& rank : job) {
    end = std::max(end, rank.last_time());
    is_running |= rank.state == RankTrace::State::running;
  }
  decltype(trace_format::Header::host) host{};
  gethostname(host.data(), host.size() - 1);
  if (!is_running || host != job.front().header.host) return end;
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  return std::max<std::int64_t>(end, now.count());
}

TrackEvent event_of(const RankTrace& rank, const CallRecord& call, const std::string& group) {
  const std::string outcome = call.outcome != 0 ? rank.names[call.outcome] : "unfinished";
  const std::string& name = rank.names[call.name];
  TrackEvent event(outcome == trace_format::success ? name : fmt::format("{} ({})", name, outcome));
  event.with("group", group)
      .with("bytes", static_cast<std::int64_t>(call.bytes))
      .with("type", rank.names[call.type])
      .with("op", rank.names[call.op])
      .with("quantization", rank.names[call.quantization])
      .with("algorithm", rank.names[call.algorithm])
      .with("form", (call.flags & CallRecord::async) != 0 ? "async" : "blocking")
      .with("outcome", outcome);
  if (call.number != 0) event.with("number", static_cast<std::int64_t>(call.number));
  const bool is_transfer = (call.flags & CallRecord::transfer) != 0;
  if (call.peer >= 0) event.with(is_transfer ? "peer" : "root", call.peer);
  if (is_transfer) event.with("tag", call.tag);
  return event;
}

// Slices on one track would have to nest, so calls that overlap go to further tracks.
class GroupTracks {
 public:
  GroupTracks(std::string name, PerfettoWriter::Track parent)
      : name_(std::move(name)), parent_(parent) {}

  const std::string& name() const { return name_; }
  // The first track that is free from `start` on. Calls come in the order of their starts.
  PerfettoWriter::Track take(PerfettoWriter& writer, std::int64_t start, std::int64_t end) {
    for (; !busy_.empty() && busy_.begin()->first <= start; busy_.erase(busy_.begin()))
      free_.insert(busy_.begin()->second);
    const PerfettoWriter::Track track =
        free_.empty() ? writer.add_track(name_, parent_) : free_.extract(free_.begin()).value();
    busy_.emplace(end, track);
    return track;
  }

 private:
  std::string name_;
  PerfettoWriter::Track parent_;
  std::set<PerfettoWriter::Track> free_;
  std::multimap<std::int64_t, PerfettoWriter::Track> busy_;  // By the time until which it is.
};

void write_markers(PerfettoWriter& writer, PerfettoWriter::Track track, const RankTrace& rank) {
  writer.add_instant(track,
                     TrackEvent("joined")
                         .with("host", rank.host)
                         .with("pid", rank.header.pid)
                         .with("clock", rank.is_aligned_by_wall_clock ? "not aligned" : ""),
                     rank.header.started);
  if (rank.dropped != 0) {
    const auto first = std::ranges::find_if(rank.calls, &CallRecord::outcome);
    writer.add_instant(track, TrackEvent(counted(rank.dropped, "call") + " dropped"),
                       first != rank.calls.end() ? first->start : rank.header.started);
  }
  if (rank.is_truncated) writer.add_instant(track, TrackEvent("file truncated"), rank.last_time());
  constexpr std::array ends = {"left", "still running", "killed after this"};
  writer.add_instant(track, TrackEvent(ends.at(static_cast<std::size_t>(rank.state))),
                     rank.last_time());
}

void write_rank(PerfettoWriter& writer, PerfettoWriter::Track parent, const JobTrace& job,
                const RankTrace& rank, std::int64_t job_end) {
  constexpr std::array states = {"", " (running)", " (killed)"};
  const PerfettoWriter::Track track = writer.add_track(
      fmt::format("rank {}{}", rank.header.rank, states.at(static_cast<std::size_t>(rank.state))),
      parent);
  write_markers(writer, track, rank);
  const std::int64_t rank_end = rank.state == RankTrace::State::left ? rank.last_time() : job_end;
  std::map<std::uint64_t, GroupTracks> groups;
  for (const CallRecord& call : rank.calls) {
    if (!groups.contains(call.group))
      groups.try_emplace(call.group, group_name(job, call.group), track);
    GroupTracks& group = groups.at(call.group);
    const std::int64_t end = call.outcome != 0 ? call.end : rank_end;
    writer.add_slice(group.take(writer, call.start, end), event_of(rank, call, group.name()),
                     call.start, end);
  }
}

}  // namespace

void write_timeline(std::ostream& out, const std::vector<JobTrace>& jobs) {
  std::int64_t origin = std::numeric_limits<std::int64_t>::max();
  for (const JobTrace& job : jobs) {
    for (const RankTrace& rank : job) origin = std::min(origin, rank.header.started);
  }
  PerfettoWriter writer(out, origin);
  for (std::size_t index = 0; index < jobs.size(); ++index) {
    const JobTrace& job = jobs[index];
    const PerfettoWriter::Track track = writer.add_track(fmt::format("job {}", index + 1));
    const std::int64_t end = end_of_job(job);
    auto next = job.begin();
    for (int rank = 0; rank < job.front().header.ranks; ++rank) {
      if (next != job.end() && next->header.rank == rank) {
        write_rank(writer, track, job, *next++, end);
      } else {
        writer.add_instant(writer.add_track(fmt::format("rank {} (no file)", rank), track),
                           TrackEvent("no file"), job.front().header.started);
      }
    }
  }
}

}  // namespace shoal::cli
