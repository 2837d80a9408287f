#pragma once

#include <string>

#include "shoal/export.hpp"

namespace shoal {

/// For each job of process `pid`: every rank's last and current call in every group, and who waits
/// for whom. It reads the job's shared memory, so the ranks may be blocked or stopped. Throws if
/// the process is in no job or belongs to another user. Any thread may call it.
SHOAL_API std::string job_status(int pid);

}  // namespace shoal
