// Measures the networks' bandwidth at a job's start, for SHOAL_BANDWIDTH=measure.
#pragma once

#include <memory>

#include "engine/progress/progress_thread.hpp"

namespace shoal::detail {

// A collective of the whole job, made before it has any group. Every rank stores the same rates.
void measure_networks(const std::shared_ptr<ProgressThread>& progress_thread, int networks,
                      const Settings& settings);

}  // namespace shoal::detail
