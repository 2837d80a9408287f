// The functions that build one rank's schedule, each for two ranks or more. Only mesh also serves a
// single rank.
#pragma once

#include "schedule/schedule.hpp"

namespace shoal::detail {

Schedule mesh_all_reduce_one_shot(RankInfo info);
Schedule mesh_all_reduce_two_shot(RankInfo info);
Schedule mesh_all_reduce_star(RankInfo info);
Schedule mesh_reduce_one_shot(RankInfo info);
Schedule mesh_reduce_two_shot(RankInfo info);
Schedule mesh_broadcast(RankInfo info);
Schedule mesh_all_gather(RankInfo info);
Schedule mesh_reduce_scatter(RankInfo info);
Schedule mesh_gather(RankInfo info);
Schedule mesh_scatter(RankInfo info);
Schedule mesh_all_to_all(RankInfo info);
// The round in which each rank reduces its own slice.
void add_mesh_reduce_scatter(ScheduleBuilder& steps, RankInfo info, StepOperand result);

Schedule ring_all_reduce(RankInfo info);
Schedule ring_reduce(RankInfo info);
Schedule ring_broadcast(RankInfo info);
Schedule ring_all_gather(RankInfo info);
Schedule ring_reduce_scatter(RankInfo info);

Schedule rhd_all_reduce(RankInfo info);
Schedule rhd_reduce(RankInfo info);
Schedule rhd_broadcast(RankInfo info);
Schedule rhd_all_gather(RankInfo info);
Schedule rhd_reduce_scatter(RankInfo info);

Schedule nhr_all_reduce(RankInfo info);
Schedule nhr_broadcast(RankInfo info);
Schedule nhr_all_gather(RankInfo info);
Schedule nhr_reduce_scatter(RankInfo info);

// These follow the levels of one host, and need `RankInfo::domains`.
Schedule tree_all_reduce(RankInfo info);
Schedule tree_all_reduce_two_shot(RankInfo info);
Schedule tree_reduce(RankInfo info);
Schedule tree_broadcast(RankInfo info);
Schedule tree_all_gather(RankInfo info);
Schedule tree_reduce_scatter(RankInfo info);
// So do these, which also reduce in rank order.
Schedule gather_all_reduce(RankInfo info);
Schedule gather_reduce(RankInfo info);
Schedule direct_all_reduce(RankInfo info);
Schedule leaders_all_reduce(RankInfo info);
Schedule chain_all_reduce(RankInfo info);
Schedule chain_all_reduce_star(RankInfo info);
Schedule pipeline_all_reduce(RankInfo info);
Schedule chain_reduce(RankInfo info);
Schedule chain_reduce_scatter(RankInfo info);

// A tree inside each host, and `inner` between hosts. With one host, or one rank in each, it is
// just `inner`. For all_reduce, reduce_scatter, all_gather, broadcast, reduce and barrier.
Schedule hierarchical(Collective collective, BuildSchedule inner, RankInfo info);

}  // namespace shoal::detail
