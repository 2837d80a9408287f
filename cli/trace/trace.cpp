// `shoal trace`: merges the files in a folder into one timeline, and says what is amiss in it.
#include <algorithm>
#include <fstream>
#include <set>

#include "errors.hpp"
#include "support/printable.hpp"
#include "text.hpp"
#include "trace/clocks.hpp"
#include "trace/timeline.hpp"

namespace shoal::cli {
namespace {

std::set<std::filesystem::path> trace_files_in(const std::string& folder) {
  std::error_code error;
  const std::filesystem::directory_iterator entries(folder, error);
  if (error) refuse("cannot read the folder {}: {}.", printable(folder), error.message());
  std::set<std::filesystem::path> paths;
  for (const auto& entry : entries) {
    if (entry.path().extension() == trace_format::extension) paths.insert(entry.path());
  }
  return paths;
}

// In the order of their starts, with their clocks aligned.
std::vector<JobTrace> read_jobs(const std::string& folder) {
  std::map<std::pair<std::uint64_t, int>, std::map<int, RankTrace>> found;
  for (const std::filesystem::path& path : trace_files_in(folder)) {
    try {
      RankTrace trace = read_rank_trace(path);
      const int rank = trace.header.rank;
      auto& ranks = found[{trace.header.job, trace.header.ranks}];
      if (!ranks.try_emplace(rank, std::move(trace)).second)
        refuse("another file has rank {} of the same job.", rank);
    } catch (const Error& error) {
      fmt::print(stderr, "shoal: skipping {}: {}\n", printable(path.string()), error.what());
    }
  }
  if (found.empty()) {
    refuse("{} holds no trace that can be read. Run a job with SHOAL_TRACE set to that folder.",
           printable(folder));
  }
  std::vector<JobTrace> jobs;
  for (auto& [id, ranks] : found) {
    JobTrace& job = jobs.emplace_back();
    for (auto& [rank, trace] : ranks) job.push_back(std::move(trace));
    align_clocks(job);
  }
  std::ranges::sort(jobs, {}, [](const JobTrace& job) { return job.front().header.started; });
  return jobs;
}

std::string describe_unfinished(const JobTrace& job, const RankTrace& rank) {
  const auto call = std::ranges::find(rank.calls, 0, &trace_format::CallRecord::outcome);
  if (call == rank.calls.end()) return "";
  return fmt::format(", in {}{} on \"{}\"", rank.names[call->name],
                     call->number != 0 ? fmt::format(" #{}", call->number) : "",
                     group_name(job, call->group));
}

void print_job_summary(std::size_t number, const JobTrace& job) {
  std::map<std::string, std::vector<int>> notes;
  std::size_t calls = 0;
  std::vector<bool> has_file(job.front().header.ranks);
  for (const RankTrace& rank : job) {
    const auto note = [&](const std::string& text) { notes[text].push_back(rank.header.rank); };
    if (rank.state == RankTrace::State::killed) note("killed" + describe_unfinished(job, rank));
    if (rank.state == RankTrace::State::running)
      note("still running" + describe_unfinished(job, rank));
    if (rank.is_truncated) {
      note("the file is truncated");
    } else if (rank.dropped != 0) {
      note("the oldest calls were dropped");
    }
    if (rank.is_aligned_by_wall_clock)
      note("placed by the wall clock, for want of a call shared with other hosts");
    calls += rank.calls.size();
    has_file[rank.header.rank] = true;
  }
  for (int rank = 0; rank < std::ssize(has_file); ++rank) {
    if (!has_file[rank]) notes["no file"].push_back(rank);
  }
  fmt::print("job {}: {}, {}\n", number, counted(has_file.size(), "rank"), counted(calls, "call"));
  for (const auto& [text, ranks] : notes)
    fmt::print("  rank{} {}: {}\n", ranks.size() == 1 ? "" : "s", format_ranges(ranks), text);
}

}  // namespace

int trace(const std::string& folder, const std::string& output) {
  const std::filesystem::path path = output.empty()
                                         ? std::filesystem::path(folder) / "timeline.pftrace"
                                         : std::filesystem::path(output);
  const std::string shown = printable(path.string());
  if (path.extension() == trace_format::extension)
    refuse("-o: {} has the name of a rank's file. End it in .pftrace.", shown);
  const std::vector<JobTrace> jobs = read_jobs(folder);
  std::ofstream file(path, std::ios::binary);
  if (!file) refuse("cannot write {}: {}. Name another file with -o.", shown, std::strerror(errno));
  write_timeline(file, jobs);
  file.close();
  checked(file ? 0 : -1, ("write " + shown).c_str());
  for (std::size_t index = 0; index < jobs.size(); ++index)
    print_job_summary(index + 1, jobs[index]);
  fmt::print("Wrote {}. Open it at https://ui.perfetto.dev\n", shown);
  return 0;
}

}  // namespace shoal::cli
