#include "engine/context.hpp"

#include <fmt/core.h>

#include <vector>

namespace shoal::detail {

Context::Context(std::shared_ptr<Segment> segment, int rank, int threads)
    // NOLINTNEXTLINE(bugprone-throw-keyword-missing): it is thrown later
    : out_of_memory(ErrorCode::system, fmt::format("rank {} of the job ran out of memory.", rank)),
      kernels(best_kernels()),
      allocator(std::move(segment), rank),
      teardown(allocator.segment().record(rank).teardown),
      progress(allocator.segment().record(rank).doorbell, teardown),
      worker_pool(kernels, threads) {
  allocator.segment().record(rank).threads = threads;
  allocator.segment().record(rank).binding = Binding::of_this_thread(rank);
}

void Context::place_on_one_host() {
  const Segment& segment = allocator.segment();
  std::vector<Cores> all(segment.ranks());
  std::vector<Binding> bindings(segment.ranks());
  std::vector<Location> locations(segment.ranks());
  for (int rank = 0; rank < segment.ranks(); ++rank) {
    all[rank] = segment.record(rank).cores;
    bindings[rank] = segment.record(rank).binding;
    locations[rank] = bindings[rank].location;
  }
  const Cores& own = all[allocator.rank()];
  place({.hosts = {},
         .networks = {},
         .locations = std::move(locations),
         .caches = caches_of(bindings),
         .ranks_per_core = ranks_per_core(all),
         .oversubscription = oversubscription_of(own, all),
         .own_cores = share_of(own, all),
         .net = nullptr});
}

void Context::place(Placement placement) {
  placement_ = std::move(placement);
  const Segment& segment = allocator.segment();
  for (int rank = 0; rank < segment.ranks(); ++rank) {
    if (segment.is_here(rank)) max_threads_ = std::max(max_threads_, segment.record(rank).threads);
    if (!hosts().empty()) segment.record(rank).remote_status.host = hosts()[rank] + 1;
  }
  kernels.streamed_bytes = streamed_bytes(placement_.caches);
  progress.set_up(placement_.oversubscription, net());
  progress.yield_policy().allow_for(placement_.ranks_per_core);
}

void Context::set_networks(std::vector<Network> networks) {
  const std::lock_guard lock(mutex_);
  placement_.networks = std::move(networks);
  ++networks_version_;
}

Liveness Context::liveness_of(int rank) const {
  return allocator.segment().is_here(rank) ? allocator.segment().liveness_of(rank)
                                           : net()->liveness_of(rank);
}

Planner& Context::planner(std::span<const int> members, int rank, const Settings& settings) {
  const int size = static_cast<int>(members.size());
  Topology topology = Topology::one_host(size, placement_.ranks_per_core, settings.costs);
  topology.caches = placement_.caches;
  const std::lock_guard lock(mutex_);
  if (!hosts().empty()) {
    std::map<int, int> numbers;
    for (const int member : members) {
      topology.hosts.push_back(numbers.emplace(hosts()[member], numbers.size()).first->second);
    }
    if (numbers.size() == 1) topology.hosts.clear();
    if (topology.spans_hosts()) topology.networks = placement_.networks;
  }
  std::vector<Location> own_locations(size);
  for (int index = 0; index < size; ++index) own_locations[index] = locations()[members[index]];
  topology.set_locations(std::move(own_locations));
  const Preference& preference = settings.preference;
  return planners_
      .try_emplace({size, rank, topology.hosts, topology.locations, preference, networks_version_},
                   topology, rank, preference, topology.spans_hosts() ? 1 : max_threads_)
      .first->second;
}

}  // namespace shoal::detail
