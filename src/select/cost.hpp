// Prices any algorithm from its schedule, so that a new one needs no formula.
#pragma once

#include <cstddef>
#include <set>
#include <vector>

#include "algorithms/registry.hpp"
#include "select/chunks.hpp"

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

// In all these, `width` is the size of a partial result as a multiple of an element's.
Load load_of(const Schedule& schedule, const Fabric& fabric, int width = 1);

// The slices that a step reads or writes for one of its operands.
inline double volume_at(const Step& step, StepOperand operand, int width) {
  return step.slices.count * (operand.partial ? width : 1);
}

// The seconds for something in a pass, which depend on the bytes in its chunks.
struct ChunkTime {
  double fixed = 0;
  double per_byte = 0;

  double at(double chunk) const { return fixed + chunk * per_byte; }
};

// One pass of one schedule between hosts. A concurrent algorithm has two such lanes.
struct LaneProfile {
  int slices = 1;
  int rounds = 0;
  ChunkTime pass;       // From its first round to its last.
  ChunkTime held;       // For how long it is among a rank's passes in flight.
  ChunkTime link;       // The busier direction of the busiest host.
  ChunkTime processor;  // The busiest rank.
  double link_slices = 0;
  Load load;
};

// The ranks that some algorithm keeps busiest: the root, both ends of a chain, the top of a
// binomial tree's largest full branch, and the last rank within the largest power of two.
std::set<int> representative_ranks(int ranks);

// The loads of a few ranks, which stand for all: no rank has much more to do than the busiest.
struct Profile {
  int slices = 1;
  int rounds = 0;
  std::vector<Load> loads;
  std::vector<LaneProfile> lanes{};  // Between hosts, these replace the loads.
  int width = 1;  // Chunks are as many times shorter, so that the partial results fit.
};

Profile profile_of(const Algorithm& algorithm, const Topology& topology, int width = 1);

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
