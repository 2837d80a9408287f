// The time of one pass of an algorithm. Each message is priced by the level that it crosses, for
// the two ranks and for the link that it shares with others.
#pragma once

#include <vector>

#include "algorithms/registry.hpp"
#include "select/topology.hpp"

namespace shoal::detail {

// What one rank does in one pass. Volumes are in slices.
struct Load {
  int messages = 0;
  double sent = 0;
  double received = 0;
  double local = 0;  // Its own slices that it reads or writes, apart from sending them.
  double reduced = 0;
};

// The slices that a step reads or writes for one of its operands, given the `partial_width`.
inline double volume_at(const Step& step, StepOperand operand, int width) {
  return step.slices.count * (operand.partial ? std::max(width, 1) : 1);
}

// The seconds for something in a pass, which depend on the bytes in its chunks.
struct ChunkTime {
  double fixed = 0;
  double per_byte = 0;

  double at(double chunk) const { return fixed + chunk * per_byte; }
};

// One pass of one schedule. A concurrent algorithm has two such lanes.
struct LaneProfile {
  int slices = 1;
  int chunks = 1;  // In a pass: more than the slices if the schedule gathers.
  int rounds = 0;
  ChunkTime pass;          // From its first round to its last.
  ChunkTime held;          // For how long it is among a rank's passes in flight.
  ChunkTime link;          // The busiest, at any level.
  ChunkTime processor;     // The busiest rank.
  double link_slices = 0;  // What leaves or enters the busiest host.
  Load load;
};

struct Profile {
  int slices = 1;  // Into which the data is cut.
  int rounds = 0;
  std::vector<LaneProfile> lanes{};
  int width = 1;  // Chunks are as many times shorter, so that the partial results fit.
};

// Building every rank's schedule would take time that grows with the square of the ranks.
enum class Sampling : bool { some_ranks, all_ranks };

// `domains` are the topology's, and `width` is the `partial_width` of the call.
Profile profile_of(const Algorithm& algorithm, const Topology& topology, const Domains& domains,
                   int width = 0, Sampling sampling = Sampling::some_ranks);

}  // namespace shoal::detail
