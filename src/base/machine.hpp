// A host's sockets, NUMA nodes and caches, from hwloc, and where a rank lies among them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace shoal::detail {

// The domains that hold all of a rank's CPUs. Ranks under one kernel number them alike.
struct Location {
  static constexpr std::int32_t none = -1;  // It may run in several, or the host has no such level.

  std::int32_t socket = none;
  std::int32_t node = none;   // As the kernel numbers NUMA nodes.
  std::int32_t cache = none;  // A cache domain: the cores that share a last-level cache.

  auto operator<=>(const Location&) const = default;  // NOLINT(modernize-use-nullptr)
};

// What a rank's CPUs have. Plain data with no padding, so that ranks can publish it.
struct Binding {
  // From the calling thread's affinity. Tests put real ranks on a synthetic machine with
  // SHOAL_TEST_MACHINE=DESCRIPTION[@CORE,CORE,...], which lists each rank's core, by default its
  // own number. A negative one leaves the rank unpinned.
  static Binding of_this_thread(int rank);

  Location location;
  // It may run in the cache domains from `first_cache` on, of which there are `cache_count`.
  std::int32_t first_cache = 0;
  std::int32_t cache_count = 0;
  // The smallest of its CPUs' caches, or 0 if that is not known.
  std::uint32_t own_cache_kib = 0;
  std::uint32_t last_cache_kib = 0;
  std::uint32_t unused = 0;
};

// In bytes, or 0 where unknown.
struct Caches {
  std::size_t own = 0;   // A core's largest private cache.
  std::size_t last = 0;  // The last-level cache, divided by the ranks that share it.
};

// The least that any rank has. `all` holds every rank under one kernel.
Caches caches_of(std::span<const Binding> all);

class Machine {
 public:
  // Read on first use. It has no CPUs if hwloc can tell nothing.
  static const Machine& real();
  // In hwloc's syntax, as "package:2 numa:2 l3:4 core:8". Throws if that is not valid.
  static Machine synthetic(std::string_view description);

  int cores() const { return static_cast<int>(first_cpus_.size()); }
  bool has_several_nodes() const { return has_several_nodes_; }
  // Cores count from 0 in hwloc's order, in which neighbours are close.
  Binding binding_of_core(int core) const { return cpus_[first_cpus_[core]]; }
  Binding binding_of_this_thread() const;

 private:
  class Loader;
  // Of a rank that may run on the CPUs for which `is_allowed` holds.
  template <class Predicate>
  Binding binding_of(Predicate is_allowed) const;
  friend Binding;

  std::vector<Binding> cpus_;  // By the kernel's number.
  std::vector<bool> is_online_;
  std::vector<int> first_cpus_;  // Of each core.
  bool has_several_nodes_ = false;
};

}  // namespace shoal::detail
