// A launch is two processes. The one that the user started only forwards signals and waits. Its
// child, the supervisor, is the ranks' parent and adopts their orphans, so that it can end a whole
// job even after the first has been killed. All stay in the user's process group, which keeps the
// terminal working for rank 0, and Ctrl-Z for the job.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <vector>

#include "commands.hpp"
#include "run/placement.hpp"

namespace shoal::cli {

struct Launch {
  const RunOptions& options;
  std::vector<Cpus> cpus;  // For each rank; empty if they are not pinned.
  sigset_t handled;        // Blocked in the supervisor, and waited for.
  sigset_t original_mask;  // For the ranks.
};

// Makes this process the supervisor, runs the job and returns the exit status.
int supervise(const Launch& launch);

// Has `signal` sent to this process when `parent` dies, or now if it already has.
void die_with(pid_t parent, int signal);

}  // namespace shoal::cli
