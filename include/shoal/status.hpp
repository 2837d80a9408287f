// Finds the ranks that are slow or stuck: from inside a job, or from outside as `shoal status`
// does.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shoal/communicator.hpp"
#include "shoal/export.hpp"

namespace shoal {

/// A rank that keeps arriving after the others.
struct Straggler {
  int rank;               ///< In the communicator.
  Collective collective;  ///< The kind of call in which it has cost the most time.
  double share;           ///< The fraction of the recent calls of that kind in which it was last.
  std::chrono::duration<double> lateness;  ///< The median, over the calls in which it was last.
  std::string text;  ///< As "rank 5 arrived last in 93% of all-reduces, by 12 ms".
};

/// The stragglers in the communicator's last 127 collectives, the worst first. It is not a
/// collective, and any thread may call it. It blocks for up to 2 s if another host does not answer.
SHOAL_API std::vector<Straggler> stragglers(const Communicator& communicator);

enum class StatusFormat : std::uint8_t { text, json };

/// Describes each job of process `pid`: every rank's last and current call in every group, who
/// waits for whom, and the stragglers. The ranks may be blocked or stopped. It blocks for up to 2 s
/// if another host does not answer. Any thread may call it. Throws if the process is in no job, or
/// belongs to another user.
SHOAL_API std::string job_status(int pid, StatusFormat format = StatusFormat::text);

/// Gives `show` a new `job_status` each second. Blocks until `show` returns false, or until all of
/// the job's ranks on this host have gone, which the last status shows.
SHOAL_API void watch_job(int pid, StatusFormat format,
                         const std::function<bool(const std::string&)>& show);

}  // namespace shoal
