#include "engine/context.hpp"

#include <fmt/core.h>

#include <vector>

namespace shoal::detail {

Context::Context(std::shared_ptr<Segment> segment, int rank, int threads)
    // NOLINTNEXTLINE(bugprone-throw-keyword-missing): it is thrown later
    : out_of_memory(ErrorCode::system, fmt::format("rank {} of the job ran out of memory.", rank)),
      kernels(best_kernels()),
      station(std::move(segment), rank),
      teardown(station.segment().record(rank).teardown),
      progress(station.segment().record(rank).doorbell, teardown),
      crew(kernels, threads) {
  station.segment().record(rank).threads = threads;
}

void Context::survey_job() {
  std::vector<Cores> all(station.segment().ranks());
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    all[rank] = station.segment().record(static_cast<int>(rank)).cores;
  }
  const Cores& own = all[station.rank()];
  place({{}, {}, ranks_per_core(all), crowding_of(own, all), share_of(own, all), nullptr});
}

void Context::place(Placement placement) {
  placement_ = std::move(placement);
  for (int rank = 0; rank < station.segment().ranks(); ++rank) {
    if (!station.segment().is_here(rank)) continue;
    spread_ = std::max(spread_, station.segment().record(rank).threads);
  }
  progress.set_up(placement_.crowding, exchange());
  progress.courtesy().allow_for(placement_.ranks_per_core);
}

void Context::set_networks(std::vector<Network> networks) {
  const std::lock_guard lock(mutex_);
  placement_.networks = std::move(networks);
  ++networks_version_;
}

Life Context::life_of(int rank) const {
  return station.segment().is_here(rank) ? station.segment().life_of(rank)
                                         : exchange()->life_of(rank);
}

Planner& Context::planner(std::span<const int> members, int rank, const Settings& settings) {
  const int size = static_cast<int>(members.size());
  Topology topology = Topology::one_host(size, placement_.ranks_per_core, settings.costs);
  const std::lock_guard lock(mutex_);
  if (!hosts().empty()) {
    std::map<int, int> numbers;
    for (const int member : members) {
      topology.hosts.push_back(numbers.emplace(hosts()[member], numbers.size()).first->second);
    }
    if (numbers.size() == 1) topology.hosts.clear();
    if (topology.spans_hosts()) topology.networks = placement_.networks;
  }
  const Preference preference = Preference::of(settings);
  return planners_
      .try_emplace({size, rank, topology.hosts, preference, networks_version_}, topology, rank,
                   preference, topology.spans_hosts() ? 1 : spread_)
      .first->second;
}

}  // namespace shoal::detail
