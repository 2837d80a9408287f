// Collects the reports of a job's ranks from all its hosts.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "transport/shm/rank_report.hpp"

namespace shoal::detail {

// One group's members, in its order. A member is null if it has not created the group, or did not
// answer.
struct GroupReport {
  const MemberReport* any;  // One that is not null.
  std::vector<const MemberReport*> members;

  int job_rank(int rank) const { return any->members[rank]; }
  int size() const { return static_cast<int>(members.size()); }
};

// It cannot be copied, since `groups` points into `ranks`.
struct JobReport {
  JobReport(std::vector<RankReport> all, std::vector<int> hosts);
  JobReport(const JobReport&) = delete;
  JobReport& operator=(const JobReport&) = delete;

  std::vector<RankReport> ranks;
  std::vector<int> hosts;  // Of each rank, from 0.
  std::map<std::uint64_t, GroupReport> groups;
};

// Limits a survey that a rank makes itself.
struct SurveyScope {
  std::uint64_t group;
  std::span<const int> members;
  std::function<void()> poll_network;  // Saves waiting for the network thread.
};

// Waits for at most 2 s, and only for other hosts.
JobReport survey_job(const Segment& segment, const std::optional<SurveyScope>& scope = {});

}  // namespace shoal::detail
