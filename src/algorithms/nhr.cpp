// Nonuniform hierarchical ring: ceil(log2 p) rounds for any p, and p - 1 slices sent per rank.
//
// Each slice travels a binomial tree rooted at its owner. A slice whose owner is k ranks ahead
// moves on in the round whose distance is the lowest set bit of k. The trees are rotations of each
// other, so a round has one partner each way, and the nearest partner gets the most data.
#include <algorithm>
#include <bit>

#include "algorithms/algorithms.hpp"

namespace shoal::detail {
namespace {

// The slices that cross the link between the ranks `far` and `far - distance`.
Slices crossing(RankInfo info, int far, int distance) {
  return {far, (info.size + distance - 1) / (2 * distance), 2 * distance};
}

int longest_distance(RankInfo info) {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(info.size - 1)));
}

void reduce_scatter_rounds(ScheduleBuilder& steps, RankInfo info) {
  for (int distance = 1; distance < info.size; distance *= 2) {
    const StepOperand held = distance == 1 ? input : accumulator;
    const bool last = distance == longest_distance(info);
    steps.next_round();
    steps.copy(crossing(info, info.ahead(distance), distance), held, peer(info.ahead(distance)));
    steps.reduce(crossing(info, info.rank, distance),
                 {held, peer(info.behind(distance), held.partial)}, last ? output : accumulator,
                 last);
    // With an odd count, one slice neither leaves nor gains anything in the first round.
    if (distance == 1 && info.size % 2 == 1) steps.copy({info.behind(1)}, input, accumulator);
  }
}

// The reduce-scatter, backwards.
void all_gather_rounds(ScheduleBuilder& steps, RankInfo info) {
  for (int distance = longest_distance(info); distance >= 1; distance /= 2) {
    steps.next_round();
    steps.copy(crossing(info, info.rank, distance), output, peer(info.behind(distance)));
    steps.copy(crossing(info, info.ahead(distance), distance), peer(info.ahead(distance)), output);
  }
}

// The slices that a broadcast's scatter passes through `rank`: its own and those just after it.
Slices subtree(RankInfo info, int rank) {
  const int depth = RankInfo{rank, info.size, info.root}.depth();
  return {rank, depth == 0 ? info.size : std::min(depth & -depth, info.size - depth)};
}

// What a round of the all-gather brings `rank`, less what it has from the scatter.
Slices still_lacking(RankInfo info, int rank, int distance) {
  const Slices all = crossing(info, (rank + distance) % info.size, distance);
  const int had = (subtree(info, rank).count + distance - 1) / all.stride;
  return {all.at(had, info.size), all.count - had, all.stride};
}

}  // namespace

Schedule nhr_all_reduce(RankInfo info) {
  ScheduleBuilder steps(info.size);
  reduce_scatter_rounds(steps, info);
  all_gather_rounds(steps, info);
  return steps.finish();
}

Schedule nhr_reduce_scatter(RankInfo info) {
  ScheduleBuilder steps(info.size);
  reduce_scatter_rounds(steps, info);
  return steps.finish();
}

Schedule nhr_all_gather(RankInfo info) {
  ScheduleBuilder steps(info.size);
  steps.copy({info.rank}, input, output);
  all_gather_rounds(steps, info);
  return steps.finish();
}

// The root scatters the slices down a binomial tree, and an all-gather brings each rank the rest.
Schedule nhr_broadcast(RankInfo info) {
  ScheduleBuilder steps(info.size);
  const StepOperand held = info.is_root() ? input : output;
  const int depth = info.depth();
  for (int distance = longest_distance(info); distance >= 1; distance /= 2) {
    steps.next_round();
    if (depth % (2 * distance) == 0 && depth + distance < info.size) {
      steps.copy(subtree(info, info.ahead(distance)), held, peer(info.ahead(distance)));
    } else if (depth % (2 * distance) == distance) {
      steps.copy(subtree(info, info.rank), peer(info.behind(distance)), output);
    }
  }
  for (int distance = longest_distance(info); distance >= 1; distance /= 2) {
    steps.next_round();
    const Slices given = still_lacking(info, info.behind(distance), distance);
    const Slices taken = still_lacking(info, info.rank, distance);
    if (given.count > 0) steps.copy(given, held, peer(info.behind(distance)));
    if (taken.count > 0) steps.copy(taken, peer(info.ahead(distance)), output);
  }
  if (info.is_root()) steps.copy(subtree(info, info.rank), input, output);
  return steps.finish();
}

}  // namespace shoal::detail
