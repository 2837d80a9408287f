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
Slices crossing(Seat seat, int far, int distance) {
  return {far, (seat.size + distance - 1) / (2 * distance), 2 * distance};
}

int longest_distance(Seat seat) {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(seat.size - 1)));
}

void reduce_scatter_rounds(ScheduleBuilder& steps, Seat seat) {
  for (int distance = 1; distance < seat.size; distance *= 2) {
    const End held = distance == 1 ? input : accumulator;
    const bool last = distance == longest_distance(seat);
    steps.next_round();
    steps.copy(crossing(seat, seat.ahead(distance), distance), held, peer(seat.ahead(distance)));
    steps.reduce(crossing(seat, seat.rank, distance),
                 {held, peer(seat.behind(distance), held.partial)}, last ? output : accumulator,
                 last);
    // With an odd count, one slice neither leaves nor gains anything in the first round.
    if (distance == 1 && seat.size % 2 == 1) steps.copy({seat.behind(1)}, input, accumulator);
  }
}

// The reduce-scatter, backwards.
void all_gather_rounds(ScheduleBuilder& steps, Seat seat) {
  for (int distance = longest_distance(seat); distance >= 1; distance /= 2) {
    steps.next_round();
    steps.copy(crossing(seat, seat.rank, distance), output, peer(seat.behind(distance)));
    steps.copy(crossing(seat, seat.ahead(distance), distance), peer(seat.ahead(distance)), output);
  }
}

// The slices that a broadcast's scatter passes through `rank`: its own and those just after it.
Slices subtree(Seat seat, int rank) {
  const int depth = Seat{rank, seat.size, seat.root}.depth();
  return {rank, depth == 0 ? seat.size : std::min(depth & -depth, seat.size - depth)};
}

// What a round of the all-gather brings `rank`, less what it has from the scatter.
Slices still_lacking(Seat seat, int rank, int distance) {
  const Slices all = crossing(seat, (rank + distance) % seat.size, distance);
  const int had = (subtree(seat, rank).count + distance - 1) / all.stride;
  return {all.at(had, seat.size), all.count - had, all.stride};
}

}  // namespace

Schedule nhr_all_reduce(Seat seat) {
  ScheduleBuilder steps(seat.size);
  reduce_scatter_rounds(steps, seat);
  all_gather_rounds(steps, seat);
  return steps.finish();
}

Schedule nhr_reduce_scatter(Seat seat) {
  ScheduleBuilder steps(seat.size);
  reduce_scatter_rounds(steps, seat);
  return steps.finish();
}

Schedule nhr_all_gather(Seat seat) {
  ScheduleBuilder steps(seat.size);
  steps.copy({seat.rank}, input, output);
  all_gather_rounds(steps, seat);
  return steps.finish();
}

// The root scatters the slices down a binomial tree, and an all-gather brings each rank the rest.
Schedule nhr_broadcast(Seat seat) {
  ScheduleBuilder steps(seat.size);
  const End held = seat.is_root() ? input : output;
  const int depth = seat.depth();
  for (int distance = longest_distance(seat); distance >= 1; distance /= 2) {
    steps.next_round();
    if (depth % (2 * distance) == 0 && depth + distance < seat.size) {
      steps.copy(subtree(seat, seat.ahead(distance)), held, peer(seat.ahead(distance)));
    } else if (depth % (2 * distance) == distance) {
      steps.copy(subtree(seat, seat.rank), peer(seat.behind(distance)), output);
    }
  }
  for (int distance = longest_distance(seat); distance >= 1; distance /= 2) {
    steps.next_round();
    const Slices given = still_lacking(seat, seat.behind(distance), distance);
    const Slices taken = still_lacking(seat, seat.rank, distance);
    if (given.count > 0) steps.copy(given, held, peer(seat.behind(distance)));
    if (taken.count > 0) steps.copy(taken, peer(seat.ahead(distance)), output);
  }
  if (seat.is_root()) steps.copy(subtree(seat, seat.rank), input, output);
  return steps.finish();
}

// A reduce-scatter of nothing: no rank can finish before all have begun.
Schedule nhr_barrier(Seat seat) { return nhr_reduce_scatter(seat); }

}  // namespace shoal::detail
