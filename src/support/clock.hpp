// The clock behind every timeout.
#pragma once

#include <chrono>

namespace shoal {
inline namespace support {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Saturates, so that an infinite limit gives a time that never comes.
inline Clock::time_point deadline_after(Seconds limit) {
  if (limit > Seconds(1e9)) return Clock::time_point::max();
  return Clock::now() +
         std::chrono::duration_cast<Clock::duration>(limit.count() > 0 ? limit : Seconds(0));
}

}  // namespace support
}  // namespace shoal
