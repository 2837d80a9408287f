#include "engine/context.hpp"

#include <vector>

namespace shoal::detail {

Context::Context(std::shared_ptr<Segment> segment, int rank)
    : kernels(best_kernels()),
      station(std::move(segment), rank),
      progress(station.segment().record(rank).doorbell) {}

void Context::survey_job() {
  std::vector<Cores> all(station.segment().ranks());
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    all[rank] = station.segment().record(static_cast<int>(rank)).cores;
  }
  ranks_per_core_ = ranks_per_core(all);
  progress.set_crowding(crowding_of(all[station.rank()], all));
}

Planner& Context::planner(int size, int rank, const Settings& settings) {
  const std::lock_guard lock(mutex_);
  return planners_
      .try_emplace({size, rank, settings.algorithm, settings.reproducible},
                   Topology::one_host(size, ranks_per_core_), rank,
                   Preference{settings.algorithm, settings.reproducible})
      .first->second;
}

}  // namespace shoal::detail
