#include "base/cores.hpp"

#include <sched.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "base/cgroup.hpp"
#include "base/float_mode.hpp"

namespace shoal::detail {
namespace {

namespace fs = std::filesystem;

// The cgroup's CPU quota in cores, or 0 if it is unlimited ("max" in v2, -1 in v1).
double quota_in(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : 0;
}

}  // namespace

Cores Cores::of_this_thread() {
  Cores cores;
  std::array<cpu_set_t, 2> mask{};
  const bool known = sched_getaffinity(0, sizeof mask, mask.data()) == 0;
  for (std::size_t cpu = 0; cpu < cores.allowed.size(); ++cpu) {
    cores.allowed[cpu] = !known || CPU_ISSET_S(cpu, sizeof mask, mask.data());
  }

  for (const fs::path& folder : cgroup_folders("cpu")) {
    const double quota = quota_in(folder);
    struct stat status {};
    if (quota > 0 && (cores.quota == 0 || quota < cores.quota) &&
        stat(folder.c_str(), &status) == 0) {
      cores.quota = quota;
      cores.quota_group = status.st_ino;
    }
  }
  return cores;
}

Oversubscription oversubscription_of(const Cores& own, std::span<const Cores> all) {
  decltype(own.allowed) shared;
  std::size_t overlapping = 0;
  decltype(own.allowed) same_quota;
  std::size_t same_quota_ranks = 0;
  for (const Cores& other : all) {
    if ((other.allowed & own.allowed).any()) {
      shared |= other.allowed;
      ++overlapping;
    }
    if (other.quota_group == own.quota_group) {
      same_quota |= other.allowed;
      ++same_quota_ranks;
    }
  }
  if (own.quota > 0 &&
      own.quota < static_cast<double>(std::min(same_quota_ranks, same_quota.count()))) {
    return Oversubscription::rationed;
  }
  return overlapping > shared.count() ? Oversubscription::shared : Oversubscription::none;
}

int share_of(const Cores& own, std::span<const Cores> all) {
  const auto overlapping = std::ranges::count_if(
      all, [&](const Cores& other) { return (other.allowed & own.allowed).any(); });
  const auto same_quota = std::ranges::count(all, own.quota_group, &Cores::quota_group);
  auto share = static_cast<long>(own.allowed.count()) / std::max(overlapping, 1L);
  if (own.quota > 0) share = std::min(share, static_cast<long>(own.quota) / same_quota);
  return static_cast<int>(std::max(share, 1L));
}

double ranks_per_core(std::span<const Cores> all) {
  decltype(Cores::allowed) usable;
  for (const Cores& each : all) usable |= each.allowed;
  // The choice of algorithm depends on this value, so all ranks must round it alike.
  return in_default_float_mode([&] {
    return std::max(1.0, static_cast<double>(all.size()) / static_cast<double>(usable.count()));
  });
}

}  // namespace shoal::detail
