// The supervisor of `shoal run`, which starts the ranks, waits for them and stops the job.
//
// The launcher, which the user started, only relays signals and waits. Its child, the supervisor,
// is the ranks' parent and adopts their orphans, so it can end the whole job even if the launcher
// is killed. All stay in the user's process group, so that rank 0 can read the terminal and Ctrl-Z
// stops the job.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <vector>

#include "commands.hpp"
#include "run/placement.hpp"

namespace shoal::cli {

struct LaunchConfig {
  const RunOptions& options;
  std::vector<Cpus> cpus;  // For each rank; empty if they are not pinned.
  sigset_t handled;        // Blocked in the supervisor, and waited for.
  sigset_t original_mask;  // For the ranks.
};

// Makes this process the supervisor, runs the job and returns the exit status.
int supervise(const LaunchConfig& launch);

// Has `signal` sent to this process when `parent` dies, or now if it already has.
void die_with(pid_t parent, int signal);

}  // namespace shoal::cli
