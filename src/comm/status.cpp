// `job_status` maps another process's job through /proc, and `stragglers` surveys its caller's.
#include "comm/status.hpp"

#include <fcntl.h>

#include <cerrno>
#include <filesystem>
#include <map>
#include <thread>

#include "base/fail.hpp"
#include "comm/comm_impl.hpp"

namespace shoal {
namespace detail {
namespace {

namespace fs = std::filesystem;

// Opens each job's shared-memory file, by inode. The kernel allows that only for the same user.
std::map<std::uint64_t, Descriptor> job_files_of(int pid) {
  std::error_code error;
  fs::directory_iterator entry(fmt::format("/proc/{}/fd", pid), error);
  const auto fail_denied = [&] {
    fail(ErrorCode::invalid_argument,
         "cannot read process {}: it belongs to another user, or may not be inspected.", pid);
  };
  if (error == std::errc::permission_denied) fail_denied();
  if (error) fail(ErrorCode::invalid_argument, "there is no process {}.", pid);
  const std::string wanted = fmt::format("/memfd:{} (deleted)", Segment::file_name);
  std::map<std::uint64_t, Descriptor> by_inode;
  for (; entry != fs::directory_iterator(); entry.increment(error)) {
    const fs::path target = fs::read_symlink(entry->path(), error);
    if (error == std::errc::permission_denied) fail_denied();
    if (target != wanted) continue;
    Descriptor file(open(entry->path().c_str(), O_RDWR | O_CLOEXEC));
    if (!file && errno == EACCES) fail_denied();
    if (file) by_inode.emplace(inode_of(file), duplicate(file));
  }
  return by_inode;
}

using Segments = std::vector<std::unique_ptr<Segment>>;

// The largest job is first.
Segments jobs_of(int pid) {
  Segments jobs;
  for (auto& [inode, file] : job_files_of(pid))
    jobs.push_back(std::make_unique<Segment>(std::move(file)));
  if (jobs.empty()) {
    fail(ErrorCode::invalid_argument,
         "process {} is in no Shoal job. Give the id of a rank, not of its launcher.", pid);
  }
  std::ranges::sort(jobs, std::greater(), &Segment::ranks);
  return jobs;
}

bool has_live_rank(const std::unique_ptr<Segment>& segment) {
  for (int rank = 0; rank < segment->ranks(); ++rank) {
    if (segment->liveness_of(rank) == Liveness::alive) return true;
  }
  return false;
}

std::string describe_jobs(const Segments& segments, StatusFormat format) {
  std::deque<JobStatus> jobs;
  for (const auto& segment : segments) jobs.emplace_back(*segment);
  if (format == StatusFormat::json) return status_as_json(jobs);
  std::string text;
  for (const JobStatus& job : jobs) text += (text.empty() ? "" : "\n") + status_as_text(job);
  return text;
}

// A rank may be late in one group only because it waits for a straggler in another.
void link_stragglers(std::vector<JobStraggler>& all) {
  std::set<std::pair<const GroupReport*, int>> late;
  for (const JobStraggler& each : all) late.emplace(each.group, each.rank);
  for (JobStraggler& each : all) {
    const auto cause = std::ranges::find_if(all, [&](const JobStraggler& other) {
      return !late.contains({other.group, each.rank}) &&
             2 * other.straggler.lateness >= each.straggler.lateness &&
             std::ranges::count(other.group->any->members, each.rank) != 0;
    });
    if (cause == all.end()) continue;
    each.delayed_in = cause->group;
    each.delayed_by = cause->rank;
  }
  std::ranges::sort(all, {}, [](const JobStraggler& each) {
    return std::tuple(each.delayed_in != nullptr, each.rank, each.group->any->progress.id);
  });
}

}  // namespace

JobStatus::JobStatus(const Segment& segment)
    : report(survey_job(segment)), waits(summarize_waits(report)) {
  for (const auto& [id, group] : report.groups) {
    bool is_open = false;
    for (int rank = 0; rank < group.size(); ++rank) {
      is_open |= group.members[rank] != nullptr && group.members[rank]->progress.retired == 0 &&
                 report.ranks[group.job_rank(rank)].is_present();
    }
    if (is_open) groups.push_back(&group);
  }
  // Ids are hashes, except the first group's.
  if (!groups.empty()) {
    std::ranges::sort(groups.begin() + 1, groups.end(), {}, [](const GroupReport* group) {
      return std::tie(group->any->members, group->any->name);
    });
  }
  for (const GroupReport* group : groups) {
    for (const Straggler& each : find_stragglers(*group))
      stragglers.push_back({group, each, group->job_rank(each.rank)});
  }
  link_stragglers(stragglers);
}

}  // namespace detail

std::vector<Straggler> stragglers(const Communicator& communicator) {
  const detail::CommImpl& impl = *detail::CommImpl::of(communicator);
  const std::uint64_t id = impl.checked_group().id();
  const detail::InLibrary in_library;
  const detail::JobReport job = detail::survey_job(
      impl.context.allocator.segment(),
      detail::SurveyScope{id, impl.world_ranks, [&] { impl.context.net()->poll(); }});
  const auto group = job.groups.find(id);
  return group != job.groups.end() ? detail::find_stragglers(group->second)
                                   : std::vector<Straggler>();
}

std::string job_status(int pid, StatusFormat format) {
  return detail::describe_jobs(detail::jobs_of(pid), format);
}

void watch_job(int pid, StatusFormat format, const std::function<bool(const std::string&)>& show) {
  const detail::Segments jobs = detail::jobs_of(pid);
  // The first rank opens the job's memory a moment before it counts as alive.
  for (bool is_first = true;; is_first = false) {
    const Clock::time_point next = deadline_after(Seconds(1));
    const bool goes_on = is_first || std::ranges::any_of(jobs, detail::has_live_rank);
    if (!show(detail::describe_jobs(jobs, format)) || !goes_on) return;
    std::this_thread::sleep_until(next);
  }
}

}  // namespace shoal
