#include "base/machine.hpp"

#include <hwloc.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <sstream>
#include <string>

#include "base/fail.hpp"
#include "base/process.hpp"
#include "base/text.hpp"
#include "support/thread.hpp"

namespace shoal::detail {
namespace {

// The most that Linux supports. hwloc's time grows with the square of the CPUs.
constexpr std::size_t max_cpus = 8192;

[[noreturn]] void refuse(std::string_view description, std::string_view problem) {
  fail(ErrorCode::invalid_argument,
       "\"{}\" is not a valid machine: {}. Give levels from the outside in, in hwloc's synthetic "
       "syntax, as \"package:2 numa:2 l3:4 core:8\".",
       description, problem);
}

// The words of a description, without the attributes in (...) and the memory in [...].
std::vector<std::string> levels_in(std::string_view description) {
  std::string bare;
  int depth = 0;
  for (const char each : description) {
    if (each == '(' || each == '[') ++depth;
    bare += depth == 0 ? each : ' ';
    if (each == ')' || each == ']') --depth;
  }
  if (depth != 0) refuse(description, "its brackets do not match");
  std::istringstream words(bare);
  return {std::istream_iterator<std::string>(words), {}};
}

// hwloc names no cause when it refuses a description, and wants hardware threads as the last level.
std::string checked_description(std::string_view description) {
  const std::vector<std::string> levels = levels_in(description);
  if (levels.empty()) refuse(description, "it has no level");
  std::size_t cpus = 1;
  std::set<hwloc_obj_type_t> types;
  for (const std::string_view level : levels) {
    const std::size_t colon = level.find(':');
    const std::string name(level.substr(0, colon));
    std::size_t count = 0;
    if (colon == level.npos ||
        std::from_chars(level.begin() + colon + 1, level.end(), count).ptr != level.end() ||
        count == 0) {
      refuse(description, fmt::format("\"{}\" is not a level with a positive count", level));
    }
    hwloc_obj_type_t type{};
    if (hwloc_type_sscanf(name.c_str(), &type, nullptr, 0) != 0 || type == HWLOC_OBJ_MACHINE ||
        (hwloc_obj_type_is_normal(type) == 0 && type != HWLOC_OBJ_NUMANODE) ||
        hwloc_obj_type_is_icache(type) != 0) {
      refuse(description, fmt::format("\"{}\" is none of package, numa, die, group, l3, l2, l1, "
                                      "core and pu",
                                      name));
    }
    if (types.contains(HWLOC_OBJ_PU)) refuse(description, "pu must be the last level");
    if (!types.insert(type).second && type != HWLOC_OBJ_GROUP) {
      refuse(description, fmt::format("it has {} twice", name));
    }
    if (count > max_cpus || (cpus *= count) > max_cpus) {
      refuse(description, fmt::format("it has more than {} CPUs", max_cpus));
    }
  }
  return std::string(description) + (types.contains(HWLOC_OBJ_PU) ? "" : " pu:1");
}

std::uint32_t kib_in(const hwloc_obj* cache) {
  return static_cast<std::uint32_t>(cache->attr->cache.size >> 10);
}

}  // namespace

class Machine::Loader {
 public:
  // With no description it reads this host.
  static std::optional<Machine> load(const char* description) {
    hwloc_topology_t topology = nullptr;
    if (hwloc_topology_init(&topology) != 0) return std::nullopt;
    const std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> owner(topology,
                                                                            hwloc_topology_destroy);
    if (description != nullptr && hwloc_topology_set_synthetic(topology, description) != 0) {
      return std::nullopt;
    }
    // The x86 component would move the calling thread to every CPU in turn.
    hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
    hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
    // Ranks in different cgroups must number the domains alike.
    hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
    if (hwloc_topology_load(topology) != 0) return std::nullopt;
    return Loader(topology).read();
  }

 private:
  explicit Loader(hwloc_topology_t topology) : topology_(topology) {}

  Machine read() {
    Machine machine;
    const hwloc_obj* previous_core = nullptr;
    for (hwloc_obj_t cpu = hwloc_get_obj_by_type(topology_, HWLOC_OBJ_PU, 0); cpu != nullptr;
         cpu = cpu->next_cousin) {
      if (cpu->os_index >= max_cpus) continue;
      const hwloc_obj* core = hwloc_get_ancestor_obj_by_type(topology_, HWLOC_OBJ_CORE, cpu);
      if (core == nullptr) core = cpu;
      if (std::exchange(previous_core, core) != core) {
        machine.first_cpus_.push_back(static_cast<int>(cpu->os_index));
      }
      machine.cpus_.resize(std::max<std::size_t>(machine.cpus_.size(), cpu->os_index + 1));
      machine.is_online_.resize(machine.cpus_.size());
      machine.cpus_[cpu->os_index] = binding_of(cpu, core);
      machine.is_online_[cpu->os_index] = true;
    }
    machine.has_several_nodes_ = hwloc_get_nbobjs_by_type(topology_, HWLOC_OBJ_NUMANODE) > 1;
    return machine;
  }

  Binding binding_of(const hwloc_obj* cpu, const hwloc_obj* core) {
    Binding binding;
    const hwloc_obj* last_cache = nullptr;
    for (const hwloc_obj* above = cpu; above != nullptr; above = above->parent) {
      if (above->type == HWLOC_OBJ_PACKAGE) {
        binding.location.socket = static_cast<std::int32_t>(above->logical_index);
      }
      // The nearest node counts, and of several the first, which is ordinary memory.
      const hwloc_obj* memory = above->memory_first_child;
      if (memory != nullptr && memory->type == HWLOC_OBJ_NUMANODE &&
          binding.location.node == Location::none) {
        binding.location.node = static_cast<std::int32_t>(memory->os_index);
      }
      if (hwloc_obj_type_is_dcache(above->type) == 0) continue;
      last_cache = above;
      if (hwloc_bitmap_isincluded(above->cpuset, core->cpuset) != 0) {
        binding.own_cache_kib = kib_in(above);
      }
    }
    if (last_cache == nullptr) return binding;
    binding.location.cache = binding.first_cache =
        cache_numbers_.emplace(last_cache, cache_numbers_.size()).first->second;
    binding.cache_count = 1;
    binding.last_cache_kib = kib_in(last_cache);
    return binding;
  }

  hwloc_topology_t topology_;
  std::map<const hwloc_obj*, std::int32_t> cache_numbers_;
};

const Machine& Machine::real() {
  // It is never destroyed, and has no lock that a fork could leave held.
  static constinit std::atomic<const Machine*> known{nullptr};
  const Machine* machine = known.load(std::memory_order_acquire);
  if (machine != nullptr) return *machine;
  const NoCancellation no_cancellation;
  auto loaded = std::make_unique<const Machine>(Loader::load(nullptr).value_or(Machine()));
  return known.compare_exchange_strong(machine, loaded.get()) ? *loaded.release() : *machine;
}

Machine Machine::synthetic(std::string_view description) {
  std::optional<Machine> machine = Loader::load(checked_description(description).c_str());
  if (!machine || machine->cores() == 0) refuse(description, "hwloc does not accept it");
  return *std::move(machine);
}

template <class Predicate>
Binding Machine::binding_of(Predicate is_allowed) const {
  std::optional<Binding> common;
  std::int32_t last_cache = 0;
  for (std::size_t cpu = 0; cpu < cpus_.size(); ++cpu) {
    if (!is_online_[cpu] || !is_allowed(cpu)) continue;
    const Binding& next = cpus_[cpu];
    if (!common) common = next;
    for (const auto level : {&Location::socket, &Location::node, &Location::cache}) {
      if (common->location.*level != next.location.*level) common->location.*level = Location::none;
    }
    common->first_cache = std::min(common->first_cache, next.first_cache);
    last_cache = std::max(last_cache, next.first_cache);
    common->cache_count = last_cache - common->first_cache + 1;
    common->own_cache_kib = std::min(common->own_cache_kib, next.own_cache_kib);
    common->last_cache_kib = std::min(common->last_cache_kib, next.last_cache_kib);
  }
  return common.value_or(Binding());
}

Binding Machine::binding_of_this_thread() const {
  std::array<cpu_set_t, max_cpus / CPU_SETSIZE> mask{};
  const bool known = sched_getaffinity(0, sizeof mask, mask.data()) == 0;
  return binding_of(
      [&](std::size_t cpu) { return !known || CPU_ISSET_S(cpu, sizeof mask, mask.data()); });
}

Binding Binding::of_this_thread(int rank) {
  const std::optional<std::string> setting = environment("SHOAL_TEST_MACHINE");
  if (!setting) return Machine::real().binding_of_this_thread();
  const std::size_t at = setting->find('@');
  const Machine machine = Machine::synthetic(setting->substr(0, at));
  int core = rank;
  if (at != std::string::npos) {
    const std::vector<std::string> cores = split_list(setting->substr(at + 1));
    const std::string_view own = rank < std::ssize(cores) ? cores[rank] : std::string_view();
    if (own.empty() || std::from_chars(own.begin(), own.end(), core).ptr != own.end()) {
      fail(ErrorCode::invalid_argument, "SHOAL_TEST_MACHINE lists no core for rank {}.", rank);
    }
  }
  return core < 0 ? machine.binding_of([](std::size_t) { return true; })
                  : machine.binding_of_core(core % machine.cores());
}

Caches caches_of(std::span<const Binding> all) {
  // A rank that may run in several cache domains counts in each for an equal part of itself.
  constexpr std::uint64_t whole = 1 << 20;
  std::vector<std::uint64_t> sharers;
  for (const Binding& each : all) {
    if (each.cache_count <= 0) return {};
    sharers.resize(std::max<std::size_t>(sharers.size(), each.first_cache + each.cache_count));
    for (std::uint64_t& count : std::span(sharers).subspan(each.first_cache, each.cache_count)) {
      count += whole / each.cache_count;
    }
  }
  std::optional<Caches> least;
  for (const Binding& each : all) {
    const std::uint64_t most =
        std::ranges::max(std::span(sharers).subspan(each.first_cache, each.cache_count));
    const Caches caches{std::size_t{each.own_cache_kib} << 10,
                        (std::size_t{each.last_cache_kib} << 10) / ((most + whole - 1) / whole)};
    least = {std::min(caches.own, least.value_or(caches).own),
             std::min(caches.last, least.value_or(caches).last)};
  }
  return least.value_or(Caches());
}

}  // namespace shoal::detail
