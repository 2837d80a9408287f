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

void reduce_scatter(ScheduleBuilder& steps, Seat seat) {
  for (int distance = 1; distance < seat.size; distance *= 2) {
    const End held = distance == 1 ? input : scratch;
    const bool last = distance == longest_distance(seat);
    steps.next_round();
    steps.copy(crossing(seat, seat.ahead(distance), distance), held, peer(seat.ahead(distance)));
    steps.reduce(crossing(seat, seat.rank, distance), {held, peer(seat.behind(distance))},
                 last ? output : scratch, last);
    // With an odd count, one slice neither leaves nor gains anything in the first round.
    if (distance == 1 && seat.size % 2 == 1) steps.copy({seat.behind(1)}, input, scratch);
  }
}

// The reduce-scatter, backwards.
void all_gather(ScheduleBuilder& steps, Seat seat) {
  for (int distance = longest_distance(seat); distance >= 1; distance /= 2) {
    steps.next_round();
    steps.copy(crossing(seat, seat.rank, distance), output, peer(seat.behind(distance)));
    steps.copy(crossing(seat, seat.ahead(distance), distance), peer(seat.ahead(distance)), output);
  }
}

}  // namespace

Schedule nhr_all_reduce(Seat seat) {
  ScheduleBuilder steps(seat.size);
  reduce_scatter(steps, seat);
  all_gather(steps, seat);
  return steps.finish();
}

Schedule nhr_reduce_scatter(Seat seat) {
  ScheduleBuilder steps(seat.size);
  reduce_scatter(steps, seat);
  return steps.finish();
}

Schedule nhr_all_gather(Seat seat) {
  ScheduleBuilder steps(seat.size);
  steps.copy({seat.rank}, input, output);
  all_gather(steps, seat);
  return steps.finish();
}

// The root scatters the slices down a binomial tree, and an all-gather follows.
Schedule nhr_broadcast(Seat seat) {
  ScheduleBuilder steps(seat.size);
  const int depth = seat.depth();
  const auto subtree = [&](int top, int top_depth, int distance) {
    return Slices{top, std::min(distance, seat.size - top_depth)};
  };
  for (int distance = longest_distance(seat); distance >= 1; distance /= 2) {
    steps.next_round();
    if (depth % (2 * distance) == 0 && depth + distance < seat.size) {
      steps.copy(subtree(seat.ahead(distance), depth + distance, distance),
                 seat.is_root() ? input : output, peer(seat.ahead(distance)));
    } else if (depth % (2 * distance) == distance) {
      steps.copy(subtree(seat.rank, depth, distance), peer(seat.behind(distance)), output);
    }
  }
  if (seat.is_root()) steps.copy({seat.rank}, input, output);
  all_gather(steps, seat);
  return steps.finish();
}

// A reduce-scatter of nothing: no rank can finish before all have begun.
Schedule nhr_barrier(Seat seat) { return nhr_reduce_scatter(seat); }

}  // namespace shoal::detail
