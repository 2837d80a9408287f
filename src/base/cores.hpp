// How much CPU a host's ranks have, which decides whether a waiting rank spins, yields or sleeps.
#pragma once

#include <bitset>
#include <cstdint>
#include <span>

namespace shoal::detail {

// The CPU that one rank may use. Plain data, so that ranks can publish it in shared memory.
struct Cores {
  // Reads the calling thread's affinity and its cgroups' quotas.
  static Cores of_this_thread();

  std::bitset<2048> allowed;  // The affinity mask.
  // The tightest CPU quota in cores, and the inode of the cgroup that sets it. Both are 0 for none.
  double quota = 0;
  std::uint64_t quota_group = 0;
};

enum class Oversubscription : std::uint8_t {
  none,      // Each rank has a core, so a waiting rank may spin.
  shared,    // Ranks share cores, so a waiting rank should yield.
  rationed,  // Cores are idle but the quota is short, so even yielding uses up others' time.
};

// In these three functions, `all` holds every rank under one kernel, including `own`.
Oversubscription oversubscription_of(const Cores& own, std::span<const Cores> all);

// The cores that `own` may use, divided by the ranks that compete for them. At least 1.
int share_of(const Cores& own, std::span<const Cores> all);

// Ranks per usable core, at least 1. Every rank computes the same value.
double ranks_per_core(std::span<const Cores> all);

}  // namespace shoal::detail
