// Ring: p - 1 rounds, in which a rank hears only from the one behind it and sends only to the next.
#include "algorithms/algorithms.hpp"

namespace shoal::detail {
namespace {

// Each slice starts just past its owner, and gains a contribution at every stop on its way round.
void reduce_scatter_round_the_ring(ScheduleBuilder& steps, Seat seat) {
  for (int round = 1; round < seat.size; ++round) {
    const bool last = round == seat.size - 1;
    steps.next_round();
    steps.copy({seat.behind(round)}, round == 1 ? input : accumulator, peer(seat.ahead(1)));
    steps.reduce({seat.behind(round + 1)}, {peer(seat.behind(1), /*partial=*/round > 1), input},
                 last ? output : accumulator, last);
  }
}

// Each round passes on the slice that arrived in the round before.
void all_gather_round_the_ring(ScheduleBuilder& steps, Seat seat, End own) {
  for (int round = 0; round < seat.size - 1; ++round) {
    steps.next_round();
    steps.copy({seat.behind(round)}, round == 0 ? own : output, peer(seat.ahead(1)));
    steps.copy({seat.behind(round + 1)}, peer(seat.behind(1)), output);
  }
}

}  // namespace

Schedule ring_all_reduce(Seat seat) {
  ScheduleBuilder steps(seat.size);
  reduce_scatter_round_the_ring(steps, seat);
  all_gather_round_the_ring(steps, seat, output);
  return steps.finish();
}

Schedule ring_reduce_scatter(Seat seat) {
  ScheduleBuilder steps(seat.size);
  reduce_scatter_round_the_ring(steps, seat);
  return steps.finish();
}

Schedule ring_all_gather(Seat seat) {
  ScheduleBuilder steps(seat.size);
  all_gather_round_the_ring(steps, seat, input);
  steps.copy({seat.rank}, input, output);
  return steps.finish();
}

// A chain from the root. Successive passes fill it like a pipeline.
Schedule ring_broadcast(Seat seat) {
  ScheduleBuilder steps(1);
  for (int sender = 0; sender < seat.size - 1; ++sender) {
    steps.next_round();
    if (seat.depth() == sender) steps.copy({}, sender == 0 ? input : output, peer(seat.ahead(1)));
    if (seat.depth() == sender + 1) steps.copy({}, peer(seat.behind(1)), output);
  }
  if (seat.is_root()) steps.copy({}, input, output);
  return steps.finish();
}

// A chain that starts just past the root, and ends at it.
Schedule ring_reduce(Seat seat) {
  ScheduleBuilder steps(1);
  for (int sender = 1; sender < seat.size; ++sender) {
    steps.next_round();
    if (seat.depth() == sender)
      steps.copy({}, sender == 1 ? input : accumulator, peer(seat.ahead(1)));
    if (seat.depth() == (sender + 1) % seat.size) {
      steps.reduce({}, {peer(seat.behind(1), /*partial=*/sender > 1), input},
                   seat.is_root() ? output : accumulator, seat.is_root());
    }
  }
  return steps.finish();
}

}  // namespace shoal::detail
