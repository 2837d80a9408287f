#include "run/placement.hpp"

#include <hwloc.h>
#include <sched.h>

#include <algorithm>
#include <memory>
#include <span>

#include "errors.hpp"
#include "text.hpp"

namespace shoal::cli {
namespace {

using Cores = std::vector<Cpus>;
using NumaNode = std::vector<Cores>;  // The cores behind each of its last-level caches.

Cpus cpus_in(hwloc_const_cpuset_t set) {
  Cpus cpus;
  for (int cpu = hwloc_bitmap_first(set); cpu >= 0; cpu = hwloc_bitmap_next(set, cpu)) {
    cpus.push_back(cpu);
  }
  return cpus;
}

const hwloc_obj* last_cache_of(const hwloc_obj* core) {
  const hwloc_obj* last = nullptr;
  for (const hwloc_obj* above = core; above != nullptr; above = above->parent) {
    if (hwloc_obj_type_is_dcache(above->type) != 0) last = above;
  }
  return last;
}

// Empty where hwloc cannot read the topology, as in some sandboxes.
std::vector<NumaNode> usable_nodes() {
  hwloc_topology_t machine = nullptr;
  if (hwloc_topology_init(&machine) != 0) return {};
  const std::shared_ptr<hwloc_topology> owner(machine, hwloc_topology_destroy);
  if (hwloc_topology_load(machine) != 0) return {};
  const std::shared_ptr<hwloc_bitmap_s> allowed(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  if (hwloc_get_cpubind(machine, allowed.get(), HWLOC_CPUBIND_THREAD) != 0 ||
      hwloc_topology_restrict(machine, allowed.get(), 0) != 0) {
    return {};
  }

  std::vector<NumaNode> nodes;
  const int depth = hwloc_get_type_or_below_depth(machine, HWLOC_OBJ_CORE);
  for (hwloc_obj_t core = hwloc_get_obj_by_depth(machine, depth, 0); core != nullptr;
       core = core->next_cousin) {
    if (hwloc_bitmap_iszero(core->cpuset) != 0) continue;
    if (nodes.empty() || hwloc_bitmap_isequal(core->nodeset, core->prev_cousin->nodeset) == 0) {
      nodes.emplace_back();
    }
    if (nodes.back().empty() || last_cache_of(core) != last_cache_of(core->prev_cousin)) {
      nodes.back().emplace_back();
    }
    nodes.back().back().push_back(cpus_in(core->cpuset));
  }
  return nodes;
}

Cores joined(const std::vector<Cores>& domains) {
  Cores cores;
  for (const Cores& each : domains) cores.insert(cores.end(), each.begin(), each.end());
  return cores;
}

std::vector<Cores> cores_by_node(const std::vector<NumaNode>& nodes) {
  std::vector<Cores> cores(nodes.size());
  std::ranges::transform(nodes, cores.begin(), joined);
  return cores;
}

Cpus merge(std::span<const Cpus> units) {
  Cpus all;
  for (const Cpus& unit : units) all.insert(all.end(), unit.begin(), unit.end());
  std::ranges::sort(all);
  return all;
}

// Appends `count` shares of consecutive units, as equal as possible and none empty.
void split_evenly(std::span<const Cpus> units, std::size_t count, std::vector<Cpus>& shares) {
  for (std::size_t share = 0; share < count; ++share) {
    const std::size_t first = share * units.size() / count;
    const std::size_t end = std::max(first + 1, (share + 1) * units.size() / count);
    shares.push_back(merge(units.subspan(first, end - first)));
  }
}

// Each rank in turn goes to the domain where it gets the most cores.
std::vector<std::size_t> ranks_in(const std::vector<Cores>& domains, std::size_t ranks) {
  std::vector<std::size_t> counts(domains.size());
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    std::size_t best = 0;
    for (std::size_t next = 1; next < domains.size(); ++next) {
      if (domains[next].size() * (counts[best] + 1) > domains[best].size() * (counts[next] + 1)) {
        best = next;
      }
    }
    ++counts[best];
  }
  return counts;
}

// Keeps each rank within one cache domain, so that collectives can use that level. But a job runs
// at the pace of the rank with the fewest cores, so not if that would get fewer.
void split_node(const NumaNode& node, std::size_t ranks, std::vector<Cpus>& shares) {
  const Cores cores = joined(node);
  const std::vector<std::size_t> counts = ranks_in(node, ranks);
  for (std::size_t cache = 0; cache < node.size(); ++cache) {
    if (counts[cache] == 0 || node[cache].size() / counts[cache] < cores.size() / ranks) {
      return split_evenly(cores, ranks, shares);
    }
  }
  for (std::size_t cache = 0; cache < node.size(); ++cache) {
    split_evenly(node[cache], counts[cache], shares);
  }
}

}  // namespace

int usable_cores() {
  const std::size_t cores = joined(cores_by_node(usable_nodes())).size();
  if (cores != 0) return static_cast<int>(cores);
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

std::vector<Cpus> place_ranks(int ranks) {
  const auto count = static_cast<std::size_t>(ranks);
  const std::vector<NumaNode> nodes = usable_nodes();
  const std::vector<Cores> by_node = cores_by_node(nodes);
  const Cores cores = joined(by_node);
  if (cores.empty()) return std::vector<Cpus>(count);
  std::vector<Cpus> shares;
  if (count >= cores.size()) {
    split_evenly(cores, count, shares);
  } else if (count < nodes.size()) {
    std::vector<Cpus> whole_nodes(nodes.size());
    std::ranges::transform(by_node, whole_nodes.begin(), merge);
    split_evenly(whole_nodes, count, shares);
  } else {
    const std::vector<std::size_t> counts = ranks_in(by_node, count);
    for (std::size_t node = 0; node < nodes.size(); ++node)
      split_node(nodes[node], counts[node], shares);
  }
  return shares;
}

void pin_to(const Cpus& cpus) {
  if (cpus.empty()) return;
  std::vector<cpu_set_t> mask(cpus.back() / CPU_SETSIZE + 1);
  const std::size_t bytes = mask.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, mask.data());
  if (sched_setaffinity(0, bytes, mask.data()) != 0) {
    const char* reason = std::strerror(errno);
    fmt::print(stderr, "shoal: a rank runs unpinned, since CPUs {} were refused: {}.\n",
               format_ranges(cpus), reason);
  }
}

}  // namespace shoal::cli
