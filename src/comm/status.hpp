// The two forms in which `job_status` describes a job. In both, every rank is a rank of the job.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "engine/diagnose/stragglers.hpp"
#include "engine/diagnose/wait_graph.hpp"

namespace shoal::detail {

struct JobStraggler {
  const GroupReport* group;
  Straggler straggler;
  int rank;
  // The straggler of another group that makes this rank late, or null.
  const GroupReport* delayed_in = nullptr;
  int delayed_by = -1;
};

// A job's reports, and what follows from them.
struct JobStatus {
  explicit JobStatus(const Segment& segment);

  JobReport report;
  std::vector<const GroupReport*> groups;  // Those that a rank still has open.
  WaitSummary waits;
  std::vector<JobStraggler> stragglers;
};

std::string_view name_of(RankState state);
std::string status_as_text(const JobStatus& status);
// The first job's fields are at the top, and any more are in "other_jobs".
std::string status_as_json(const std::deque<JobStatus>& jobs);

}  // namespace shoal::detail
