// Mesh: every rank exchanges with every other directly. Each reduction is one step over all ranks
// in rank order, so floats get the same bits at any message size.
#include "algorithms/algorithms.hpp"

namespace shoal::detail {
namespace {

const Slices whole{0};

std::vector<End> others(Seat seat) {
  std::vector<End> peers;
  for (int distance = 1; distance < seat.size; ++distance) {
    peers.push_back(peer(seat.ahead(distance)));
  }
  return peers;
}

std::vector<End> everyone_in_order(Seat seat) {
  std::vector<End> sources;
  sources.reserve(seat.size);
  for (int rank = 0; rank < seat.size; ++rank) {
    sources.push_back(rank == seat.rank ? input : peer(rank));
  }
  return sources;
}

// Each rank starts at another peer, so that none is everybody's first.
void send_each_its_slice(ScheduleBuilder& steps, Seat seat) {
  for (int distance = 1; distance < seat.size; ++distance) {
    steps.copy({seat.ahead(distance)}, input, peer(seat.ahead(distance)));
  }
}

void receive_each_slice(ScheduleBuilder& steps, Seat seat) {
  for (int distance = 1; distance < seat.size; ++distance) {
    steps.copy({seat.behind(distance)}, peer(seat.behind(distance)), output);
  }
}

void reduce_scatter(ScheduleBuilder& steps, Seat seat, End result) {
  steps.next_round();
  send_each_its_slice(steps, seat);
  steps.reduce({seat.rank}, everyone_in_order(seat), result, /*completes=*/true);
}

}  // namespace

// One round, in which every rank reduces everything.
Schedule mesh_all_reduce_one_shot(Seat seat) {
  ScheduleBuilder steps(1);
  steps.next_round();
  steps.multicast(whole, input, others(seat));
  steps.reduce(whole, everyone_in_order(seat), output, /*completes=*/true);
  return steps.finish();
}

// Each rank reduces one slice, and shares the result.
Schedule mesh_all_reduce_two_shot(Seat seat) {
  ScheduleBuilder steps(seat.size);
  reduce_scatter(steps, seat, output);
  steps.next_round();
  steps.multicast({seat.rank}, output, others(seat));
  receive_each_slice(steps, seat);
  return steps.finish();
}

// Rank 0 reduces everything, and shares the result. So the messages grow with the ranks, where the
// other forms' grow with the pairs.
Schedule mesh_all_reduce_star(Seat seat) {
  ScheduleBuilder steps(1);
  steps.next_round();
  if (seat.rank == 0) {
    steps.reduce(whole, everyone_in_order(seat), output, /*completes=*/true);
    steps.next_round();
    steps.multicast(whole, output, others(seat));
  } else {
    steps.copy(whole, input, peer(0));
    steps.next_round();
    steps.copy(whole, peer(0), output);
  }
  return steps.finish();
}

Schedule mesh_reduce_one_shot(Seat seat) {
  ScheduleBuilder steps(1);
  steps.next_round();
  if (seat.is_root()) {
    steps.reduce(whole, everyone_in_order(seat), output, /*completes=*/true);
  } else {
    steps.copy(whole, input, peer(seat.root));
  }
  return steps.finish();
}

// Each rank reduces one slice, and the root collects them.
Schedule mesh_reduce_two_shot(Seat seat) {
  ScheduleBuilder steps(seat.size);
  reduce_scatter(steps, seat, seat.is_root() ? output : scratch);
  steps.next_round();
  if (seat.is_root()) {
    receive_each_slice(steps, seat);
  } else {
    steps.copy({seat.rank}, scratch, peer(seat.root));
  }
  return steps.finish();
}

Schedule mesh_broadcast(Seat seat) {
  ScheduleBuilder steps(1);
  steps.next_round();
  if (seat.is_root()) steps.multicast(whole, input, others(seat));
  steps.copy(whole, seat.is_root() ? input : peer(seat.root), output);
  return steps.finish();
}

Schedule mesh_all_gather(Seat seat) {
  ScheduleBuilder steps(seat.size);
  steps.next_round();
  steps.multicast({seat.rank}, input, others(seat));
  steps.copy({seat.rank}, input, output);
  receive_each_slice(steps, seat);
  return steps.finish();
}

Schedule mesh_reduce_scatter(Seat seat) {
  ScheduleBuilder steps(seat.size);
  reduce_scatter(steps, seat, output);
  return steps.finish();
}

Schedule mesh_gather(Seat seat) {
  ScheduleBuilder steps(seat.size);
  steps.next_round();
  steps.copy({seat.rank}, input, seat.is_root() ? output : peer(seat.root));
  if (seat.is_root()) receive_each_slice(steps, seat);
  return steps.finish();
}

Schedule mesh_scatter(Seat seat) {
  ScheduleBuilder steps(seat.size);
  steps.next_round();
  if (seat.is_root()) send_each_its_slice(steps, seat);
  steps.copy({seat.rank}, seat.is_root() ? input : peer(seat.root), output);
  return steps.finish();
}

// All sends come first, which is what makes it safe in place.
Schedule mesh_all_to_all(Seat seat) {
  ScheduleBuilder steps(seat.size);
  steps.next_round();
  send_each_its_slice(steps, seat);
  steps.copy({seat.rank}, input, output);
  receive_each_slice(steps, seat);
  return steps.finish();
}

// An all-reduce of nothing.
Schedule mesh_barrier(Seat seat) { return mesh_all_reduce_one_shot(seat); }

}  // namespace shoal::detail
