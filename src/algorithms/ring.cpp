// Ring: p - 1 rounds, in which a rank hears only from the one behind it and sends only to the next.
#include "algorithms/algorithms.hpp"

namespace shoal::detail {
namespace {

// Each slice starts just past its owner, and gains a contribution at every stop on its way round.
void reduce_scatter_round_the_ring(ScheduleBuilder& steps, RankInfo info) {
  for (int round = 1; round < info.size; ++round) {
    const bool last = round == info.size - 1;
    steps.next_round();
    steps.copy({info.behind(round)}, round == 1 ? input : accumulator, peer(info.ahead(1)));
    steps.reduce({info.behind(round + 1)}, {peer(info.behind(1), /*partial=*/round > 1), input},
                 last ? output : accumulator, last);
  }
}

// Each round passes on the slice that arrived in the round before.
void all_gather_round_the_ring(ScheduleBuilder& steps, RankInfo info, StepOperand own) {
  for (int round = 0; round < info.size - 1; ++round) {
    steps.next_round();
    steps.copy({info.behind(round)}, round == 0 ? own : output, peer(info.ahead(1)));
    steps.copy({info.behind(round + 1)}, peer(info.behind(1)), output);
  }
}

}  // namespace

Schedule ring_all_reduce(RankInfo info) {
  ScheduleBuilder steps(info.size);
  reduce_scatter_round_the_ring(steps, info);
  all_gather_round_the_ring(steps, info, output);
  return steps.finish();
}

Schedule ring_reduce_scatter(RankInfo info) {
  ScheduleBuilder steps(info.size);
  reduce_scatter_round_the_ring(steps, info);
  return steps.finish();
}

Schedule ring_all_gather(RankInfo info) {
  ScheduleBuilder steps(info.size);
  all_gather_round_the_ring(steps, info, input);
  steps.copy({info.rank}, input, output);
  return steps.finish();
}

// A chain from the root. Successive passes fill it like a pipeline.
Schedule ring_broadcast(RankInfo info) {
  ScheduleBuilder steps(1);
  for (int sender = 0; sender < info.size - 1; ++sender) {
    steps.next_round();
    if (info.depth() == sender) steps.copy({}, sender == 0 ? input : output, peer(info.ahead(1)));
    if (info.depth() == sender + 1) steps.copy({}, peer(info.behind(1)), output);
  }
  if (info.is_root()) steps.copy({}, input, output);
  return steps.finish();
}

// A chain that starts just past the root, and ends at it.
Schedule ring_reduce(RankInfo info) {
  ScheduleBuilder steps(1);
  for (int sender = 1; sender < info.size; ++sender) {
    steps.next_round();
    if (info.depth() == sender)
      steps.copy({}, sender == 1 ? input : accumulator, peer(info.ahead(1)));
    if (info.depth() == (sender + 1) % info.size) {
      steps.reduce({}, {peer(info.behind(1), /*partial=*/sender > 1), input},
                   info.is_root() ? output : accumulator, info.is_root());
    }
  }
  return steps.finish();
}

}  // namespace shoal::detail
