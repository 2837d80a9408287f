// Mesh: every rank sends to every other directly. Each reduction is one step over all ranks
// in rank order, so floats get the same bits at any message size.
#include "algorithms/algorithms.hpp"

namespace shoal::detail {
namespace {

const Slices whole{0};

std::vector<StepOperand> others(RankInfo info) {
  std::vector<StepOperand> peers;
  for (int distance = 1; distance < info.size; ++distance) {
    peers.push_back(peer(info.ahead(distance)));
  }
  return peers;
}

std::vector<StepOperand> everyone_in_order(RankInfo info) {
  std::vector<StepOperand> sources;
  sources.reserve(info.size);
  for (int rank = 0; rank < info.size; ++rank) {
    sources.push_back(rank == info.rank ? input : peer(rank));
  }
  return sources;
}

// Each rank starts at another peer, so that none is everybody's first.
void send_each_its_slice(ScheduleBuilder& steps, RankInfo info) {
  for (int distance = 1; distance < info.size; ++distance) {
    steps.copy({info.ahead(distance)}, input, peer(info.ahead(distance)));
  }
}

void receive_each_slice(ScheduleBuilder& steps, RankInfo info) {
  for (int distance = 1; distance < info.size; ++distance) {
    steps.copy({info.behind(distance)}, peer(info.behind(distance)), output);
  }
}

}  // namespace

void add_mesh_reduce_scatter(ScheduleBuilder& steps, RankInfo info, StepOperand result) {
  steps.next_round();
  send_each_its_slice(steps, info);
  steps.reduce({info.rank}, everyone_in_order(info), result, /*completes=*/true);
}

// One round, in which every rank reduces everything.
Schedule mesh_all_reduce_one_shot(RankInfo info) {
  ScheduleBuilder steps(1);
  steps.next_round();
  steps.multicast(whole, input, others(info));
  steps.reduce(whole, everyone_in_order(info), output, /*completes=*/true);
  return steps.finish();
}

// Each rank reduces one slice, and shares the result.
Schedule mesh_all_reduce_two_shot(RankInfo info) {
  ScheduleBuilder steps(info.size);
  add_mesh_reduce_scatter(steps, info, output);
  steps.next_round();
  steps.multicast({info.rank}, output, others(info));
  receive_each_slice(steps, info);
  return steps.finish();
}

// Rank 0 reduces everything, and shares the result. So the messages grow with the ranks, where the
// other forms' grow with the pairs.
Schedule mesh_all_reduce_star(RankInfo info) {
  ScheduleBuilder steps(1);
  steps.next_round();
  if (info.rank == 0) {
    steps.reduce(whole, everyone_in_order(info), output, /*completes=*/true);
    steps.next_round();
    steps.multicast(whole, output, others(info));
  } else {
    steps.copy(whole, input, peer(0));
    steps.next_round();
    steps.copy(whole, peer(0), output);
  }
  return steps.finish();
}

Schedule mesh_reduce_one_shot(RankInfo info) {
  ScheduleBuilder steps(1);
  steps.next_round();
  if (info.is_root()) {
    steps.reduce(whole, everyone_in_order(info), output, /*completes=*/true);
  } else {
    steps.copy(whole, input, peer(info.root));
  }
  return steps.finish();
}

// Each rank reduces one slice, and the root collects them.
Schedule mesh_reduce_two_shot(RankInfo info) {
  ScheduleBuilder steps(info.size);
  add_mesh_reduce_scatter(steps, info, info.is_root() ? output : scratch);
  steps.next_round();
  if (info.is_root()) {
    receive_each_slice(steps, info);
  } else {
    steps.copy({info.rank}, scratch, peer(info.root));
  }
  return steps.finish();
}

Schedule mesh_broadcast(RankInfo info) {
  ScheduleBuilder steps(1);
  steps.next_round();
  if (info.is_root()) steps.multicast(whole, input, others(info));
  steps.copy(whole, info.is_root() ? input : peer(info.root), output);
  return steps.finish();
}

Schedule mesh_all_gather(RankInfo info) {
  ScheduleBuilder steps(info.size);
  steps.next_round();
  steps.multicast({info.rank}, input, others(info));
  steps.copy({info.rank}, input, output);
  receive_each_slice(steps, info);
  return steps.finish();
}

Schedule mesh_reduce_scatter(RankInfo info) {
  ScheduleBuilder steps(info.size);
  add_mesh_reduce_scatter(steps, info, output);
  return steps.finish();
}

Schedule mesh_gather(RankInfo info) {
  ScheduleBuilder steps(info.size);
  steps.next_round();
  steps.copy({info.rank}, input, info.is_root() ? output : peer(info.root));
  if (info.is_root()) receive_each_slice(steps, info);
  return steps.finish();
}

Schedule mesh_scatter(RankInfo info) {
  ScheduleBuilder steps(info.size);
  steps.next_round();
  if (info.is_root()) send_each_its_slice(steps, info);
  steps.copy({info.rank}, info.is_root() ? input : peer(info.root), output);
  return steps.finish();
}

// All sends come first, which is what makes it safe in place.
Schedule mesh_all_to_all(RankInfo info) {
  ScheduleBuilder steps(info.size);
  steps.next_round();
  send_each_its_slice(steps, info);
  steps.copy({info.rank}, input, output);
  receive_each_slice(steps, info);
  return steps.finish();
}

}  // namespace shoal::detail
