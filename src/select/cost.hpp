// Prices any algorithm from its schedule, so that a new one needs no formula.
#pragma once

#include <cstddef>
#include <vector>

#include "algorithms/registry.hpp"
#include "select/topology.hpp"

namespace shoal::detail {

// What one rank does in one pass. Volumes are in slices.
struct Load {
  int waits = 0;  // Rounds in which it receives.
  int active_rounds = 0;
  int messages = 0;
  double sent = 0;
  double received = 0;
  double local = 0;  // Its own slices that it reads or writes, apart from sending them.
  double reduced = 0;
};

Load load_of(const Schedule& schedule, const Fabric& fabric);

// The loads of a few ranks, which stand for all: no rank has much more to do than the busiest.
struct Profile {
  int slices = 1;
  int rounds = 0;
  std::vector<Load> loads;
};

Profile profile_of(const Algorithm& algorithm, const Topology& topology);

// Predicted seconds for the rank that takes longest, and what they consist of.
struct Cost {
  double waiting = 0;
  double moving = 0;
  double computing = 0;
  Load load;
  std::size_t passes = 1;

  double total() const { return waiting + moving + computing; }
};

// `bytes` is the larger of a rank's two buffers.
Cost cost_of(Collective collective, const Profile& profile, const Topology& topology,
             std::size_t bytes);

}  // namespace shoal::detail
