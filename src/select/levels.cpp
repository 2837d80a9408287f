#include "select/levels.hpp"

#include <algorithm>
#include <cmath>

#include "base/fail.hpp"
#include "schedule/hosts.hpp"
#include "select/profile.hpp"

namespace shoal::detail {
namespace {

// The cores of each domain that ranks take in turn.
std::vector<std::vector<int>> cores_by_turn(const Machine& machine,
                                            ExplainRequest::Placement placement) {
  std::vector<Location> locations(machine.cores());
  for (int core = 0; core < machine.cores(); ++core) {
    locations[core] = machine.binding_of_core(core).location;
  }
  const Domains domains(machine.cores(), {}, locations);
  const bool alternates = placement == ExplainRequest::Placement::round_robin;
  const int tier = alternates ? domains.outermost_tier().value_or(0) : 0;
  std::vector<std::vector<int>> cores(domains.count(tier));
  for (int core = 0; core < machine.cores(); ++core) {
    cores[domains.domain_of(tier, core)].push_back(core);
  }
  return cores;
}

}  // namespace

Machine machine_named(const std::string& description) {
  if (description != "this") return Machine::synthetic(description);
  if (Machine::real().cores() > 0) return Machine::real();
  fail(ErrorCode::system,
       "hwloc cannot read this machine. Describe it instead, as "
       "\"package:2 numa:2 l3:4 core:8\".");
}

void place_ranks(Topology& topology, const Machine& machine, ExplainRequest::Placement placement) {
  const std::vector<std::vector<int>> turns = cores_by_turn(machine, placement);
  const Hosts hosts(topology.spans_hosts() ? topology.hosts : std::vector(topology.ranks, 0));
  std::vector<Location> locations(topology.ranks);
  for (int host = 0; host < hosts.count(); ++host) {
    const std::span<const int> ranks = hosts.ranks(host);
    std::vector<Binding> bindings;
    for (std::size_t index = 0; index < ranks.size(); ++index) {
      const std::size_t turn = index % turns.size();
      const std::size_t sharers = (ranks.size() - turn - 1) / turns.size() + 1;
      const int core = turns[turn][index / turns.size() * turns[turn].size() / sharers];
      locations[ranks[index]] = bindings.emplace_back(machine.binding_of_core(core)).location;
    }
    if (host == hosts.largest()) topology.caches = caches_of(bindings);
  }
  topology.set_locations(std::move(locations));
}

std::vector<Explanation::Level> levels_of(const Domains& domains) {
  const int ranks = domains.count(domains.last_tier());
  std::vector<Explanation::Level> levels;
  for (int tier = 0; tier <= domains.last_tier(); ++tier) {
    if (!domains.is_physical(tier) || domains.count(tier) == 1) continue;
    levels.push_back({std::string(to_string(domains.level(tier))), domains.count(tier), {}});
    for (int rank = 0; rank < ranks; ++rank) {
      levels.back().domains.push_back(domains.domain_of(tier, rank));
    }
  }
  levels.push_back({std::string(to_string(Level::none)), ranks, {}});
  return levels;
}

void count_messages(std::vector<Explanation::Level>& levels, BuildSchedule build, RankInfo info,
                    double bytes, double chunk_bytes) {
  for (info.rank = 0; info.rank < info.size; ++info.rank) {
    const Schedule schedule = build(info);
    const double slice = bytes / schedule.data_slices();
    const double passes = std::max(std::ceil(slice / chunk_bytes), 1.0);
    for (const Step& step : schedule.steps) {
      if (!step.sends()) continue;
      for (const StepOperand& to : step.destinations) {
        const auto is_crossed = [&](const Explanation::Level& level) {
          return level.domains.empty() || level.domains[info.rank] != level.domains[to.peer];
        };
        Explanation::Level& level = *std::ranges::find_if(levels, is_crossed);
        level.messages += passes;
        level.bytes += slice * volume_at(step, step.sources.front(), info.partial_width);
      }
    }
  }
}

}  // namespace shoal::detail
