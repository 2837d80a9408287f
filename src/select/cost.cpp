#include "select/cost.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "select/lane_cost.hpp"

namespace shoal::detail {

Load load_of(const Schedule& schedule, const Fabric& fabric, int width) {
  Load load;
  int last_active = -1;
  int last_wait = -1;
  for (const Step& step : schedule.steps) {
    int peers = 0;
    if (step.sends()) {
      peers = static_cast<int>(step.destinations.size());
      load.sent += volume_at(step, step.sources.front(), width) * (fabric.multicast ? 1 : peers);
    } else {
      for (const StepOperand& from : step.sources) {
        peers += from.is_peer() ? 1 : 0;
        (from.is_peer() ? load.received : load.local) += volume_at(step, from, width);
      }
      const double written = volume_at(step, step.destinations.front(), width);
      load.local += written;
      load.reduced += written * static_cast<double>(step.sources.size() - 1);
      if (peers > 0 && std::exchange(last_wait, step.round) != step.round) ++load.waits;
    }
    load.messages += peers;
    if (peers > 0 && std::exchange(last_active, step.round) != step.round) ++load.active_rounds;
  }
  return load;
}

std::set<int> representative_ranks(int ranks) {
  const int core = static_cast<int>(std::bit_floor(static_cast<unsigned>(ranks)));
  return {0, 1 % ranks, core / 2, core - 1, ranks - 1};
}

Profile profile_of(const Algorithm& algorithm, const Topology& topology, int width) {
  Profile profile;
  profile.width = algorithm.has_partials() ? width : 1;
  if (topology.spans_hosts()) {
    for (const auto build : {algorithm.build, algorithm.build_second}) {
      if (build == nullptr) continue;
      const Network& network = topology.networks.at(profile.lanes.size());
      profile.lanes.push_back(lane_profile_of(build, topology, network, width));
      profile.slices = profile.lanes.back().slices;
      profile.rounds = std::max(profile.rounds, profile.lanes.back().rounds);
    }
    return profile;
  }
  const int ranks = topology.ranks;
  for (const int rank : representative_ranks(ranks)) {
    const Schedule schedule = algorithm.build({rank, ranks});
    profile.slices = schedule.slices;
    profile.rounds = schedule.rounds;
    profile.loads.push_back(load_of(schedule, topology.fabric, width));
  }
  return profile;
}

Cost cost_of(Collective collective, const Profile& profile, const Topology& topology,
             std::size_t bytes) {
  if (topology.spans_hosts()) return cost_between_hosts(collective, profile, topology, bytes);
  const Fabric& fabric = topology.fabric;
  const double slice = static_cast<double>(bytes) / profile.slices;
  const double chunk =
      std::min(slice, static_cast<double>(chunk_bytes(collective, topology)) / profile.width);
  const double passes = bytes == 0 ? 1 : std::ceil(slice / chunk);
  // Where data flows only one way, a sender runs ahead of its readers until the channel is full.
  constexpr double passes_ahead = 15;
  const bool streams = has_root(collective) && profile.slices == 1;
  const double stalls = streams ? std::ceil(passes / passes_ahead) : passes;

  Cost worst;
  Cost mean;
  for (const Load& load : profile.loads) {
    // In the rounds that a rank sits out, the first chunk is on its way to it or the last from it.
    const double hop = fabric.round + chunk * (fabric.byte_sent + fabric.byte_received);
    // With no root, a rank that only sends in a round still waits it out for the answer.
    const int waits = has_root(collective) ? load.waits : load.active_rounds;
    const Cost cost{
        .waiting = stalls * std::max(waits, 1) * fabric.round +
                   (profile.rounds - load.active_rounds) * hop,
        .moving = passes * load.messages * fabric.message +
                  slice * (load.sent * fabric.byte_sent + load.received * fabric.byte_received),
        .computing = slice * (load.local + load.reduced) * fabric.byte_local,
        .load = load,
        .passes = static_cast<std::size_t>(passes)};
    if (cost.total() >= worst.total()) worst = cost;
    // Rank 0 may be a root, so it stands only for itself.
    const double stands_for =
        &load == &profile.loads.front()
            ? 1
            : (topology.ranks - 1) / static_cast<double>(profile.loads.size() - 1);
    mean.moving += cost.moving * stands_for / topology.ranks;
    mean.computing += cost.computing * stands_for / topology.ranks;
  }
  if (topology.ranks == 1) worst.waiting = 0;
  // A rank that shares its core also waits out its neighbours' work.
  worst.waiting += (topology.ranks_per_core - 1) * (worst.waiting + mean.total());
  return worst;
}

}  // namespace shoal::detail
