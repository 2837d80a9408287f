// Prices any algorithm from its schedule, so that a new one needs no formula. A call is a pipeline:
// the first pass takes its rounds one after another, and each further pass adds the time of
// whatever is busiest.
#pragma once

#include <cstddef>

#include "select/chunks.hpp"
#include "select/profile.hpp"

namespace shoal::detail {

// Predicted seconds for the rank that takes longest, and what they consist of.
struct Cost {
  double waiting = 0;
  double moving = 0;
  double computing = 0;
  Load load;
  std::size_t passes = 1;
  double link_bytes = 0;  // What leaves or enters the busiest host, whichever is more.

  double total() const { return waiting + moving + computing; }
};

// `bytes` is the larger of a rank's two buffers.
Cost cost_of(Collective collective, const Profile& profile, const Topology& topology,
             std::size_t bytes);

}  // namespace shoal::detail
