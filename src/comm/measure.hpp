#pragma once

#include <memory>

#include "engine/progress/progress_thread.hpp"

namespace shoal::detail {

// A collective of the whole job, before it has any group. Every rank ends with the same rates.
void measure_networks(const std::shared_ptr<ProgressThread>& progress_thread, int networks,
                      const Settings& settings);

}  // namespace shoal::detail
