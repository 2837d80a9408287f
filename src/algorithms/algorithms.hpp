// The schedules, each for two ranks or more. Only mesh also serves a single rank.
#pragma once

#include "schedule/schedule.hpp"

namespace shoal::detail {

Schedule mesh_all_reduce_one_shot(Seat seat);
Schedule mesh_all_reduce_two_shot(Seat seat);
Schedule mesh_all_reduce_star(Seat seat);
Schedule mesh_reduce_one_shot(Seat seat);
Schedule mesh_reduce_two_shot(Seat seat);
Schedule mesh_broadcast(Seat seat);
Schedule mesh_all_gather(Seat seat);
Schedule mesh_reduce_scatter(Seat seat);
Schedule mesh_gather(Seat seat);
Schedule mesh_scatter(Seat seat);
Schedule mesh_all_to_all(Seat seat);
Schedule mesh_barrier(Seat seat);

Schedule ring_all_reduce(Seat seat);
Schedule ring_reduce(Seat seat);
Schedule ring_broadcast(Seat seat);
Schedule ring_all_gather(Seat seat);
Schedule ring_reduce_scatter(Seat seat);

Schedule rhd_all_reduce(Seat seat);
Schedule rhd_reduce(Seat seat);
Schedule rhd_broadcast(Seat seat);
Schedule rhd_all_gather(Seat seat);
Schedule rhd_reduce_scatter(Seat seat);

Schedule nhr_all_reduce(Seat seat);
Schedule nhr_broadcast(Seat seat);
Schedule nhr_all_gather(Seat seat);
Schedule nhr_reduce_scatter(Seat seat);
Schedule nhr_barrier(Seat seat);

// Mesh inside each host, and `inner` between hosts. With one host, or one rank in each, it is just
// `inner`. For all_reduce, reduce_scatter, all_gather, broadcast, reduce and barrier.
Schedule hierarchical(Collective collective, Schedule (*inner)(Seat), Seat seat);

}  // namespace shoal::detail
