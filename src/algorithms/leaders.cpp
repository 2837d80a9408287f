// Leaders: an all-reduce in rank order for many ranks that share few cores.
//
// Each of four leaders reduces a slice for all ranks. With a slice for every rank, the buffers of
// all the pairs would outgrow the cache. With one leader, the other cores would wait while it
// reduces.
#include <algorithm>

#include "algorithms/algorithms.hpp"

namespace shoal::detail {

Schedule leaders_all_reduce(RankInfo info) {
  const int slices = std::min(info.size, 4);
  const auto leader_of = [&](int slice) { return slice * info.size / slices; };
  int own = -1;
  ScheduleBuilder steps(slices);
  steps.next_round();
  for (int turn = 1; turn <= slices; ++turn) {
    const int slice = (info.rank + turn) % slices;
    if (leader_of(slice) == info.rank) {
      own = slice;
    } else {
      steps.copy({slice}, input, peer(leader_of(slice)));
    }
  }
  std::vector<StepOperand> sources;
  std::vector<StepOperand> others;
  for (int rank = 0; own >= 0 && rank < info.size; ++rank) {
    sources.push_back(rank == info.rank ? input : peer(rank));
    if (rank != info.rank) others.push_back(peer(rank));
  }
  if (own >= 0) steps.reduce({own}, std::move(sources), output, /*completes=*/true);
  steps.next_round();
  if (own >= 0) steps.multicast({own}, output, std::move(others));
  for (int slice = 0; slice < slices; ++slice) {
    if (slice != own) steps.copy({slice}, peer(leader_of(slice)), output);
  }
  return steps.finish();
}

}  // namespace shoal::detail
