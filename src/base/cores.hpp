// How much processor the ranks of a host have, which decides how they wait.
#pragma once

#include <bitset>
#include <cstdint>
#include <span>

namespace shoal::detail {

// Plain data, so that ranks can publish it in shared memory.
struct Cores {
  // The calling thread's affinity, and its control groups' quota.
  static Cores of_this_thread();

  std::bitset<2048> allowed;
  // Cores' worth of time under the tightest quota, and the control group that sets it. 0 for none.
  double quota = 0;
  std::uint64_t quota_group = 0;
};

enum class Oversubscription : std::uint8_t {
  none,      // A core for each rank: spinning costs nobody anything.
  shared,    // Ranks take turns on cores: a waiter should hand its core over.
  rationed,  // Idle cores but too little quota: even yielding burns what the others need.
};

Oversubscription oversubscription_of(const Cores& own, std::span<const Cores> all);

// The cores that a rank may use, divided by the ranks that may use any of them. At least 1.
int share_of(const Cores& own, std::span<const Cores> all);

// Ranks for each usable core, at least 1. The same on every rank.
double ranks_per_core(std::span<const Cores> all);

}  // namespace shoal::detail
