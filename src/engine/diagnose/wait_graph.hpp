// Works out who waits for whom across all of a job's groups, and where those chains end.
#pragma once

#include <vector>

#include "engine/diagnose/survey.hpp"

namespace shoal::detail {

// The ranks of the job for which a member's unfinished calls in one group have stalled.
struct MemberWaits {
  std::vector<int> collective;
  bool have_arrived =
      false;  // Those ranks are in the collective too, so only their data is missing.
  std::vector<int> transfer;
};
// The member is not null. The lists are ascending.
MemberWaits waits_of(const JobReport& job, const GroupReport& group, int rank);

// Ascending ranks of the job.
struct WaitSummary {
  std::vector<int> awaited;   // They hold the others up. This includes the next.
  std::vector<int> deadlock;  // They are blocked, and wait for each other in a cycle.
};
WaitSummary summarize_waits(const JobReport& job);

}  // namespace shoal::detail
