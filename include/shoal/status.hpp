// Inspects a running job from outside, as `shoal status` does.
#pragma once

#include <string>

#include "shoal/export.hpp"

namespace shoal {

/// Describes each job of process `pid`: every rank's last and current call in every group, and who
/// waits for whom. It only reads the job's shared memory, so it never waits for a rank, and the
/// ranks may be blocked or stopped. Any thread may call it. Throws if the process is in no job, or
/// belongs to another user.
SHOAL_API std::string job_status(int pid);

}  // namespace shoal
