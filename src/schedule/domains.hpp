// Groups a communicator's ranks by host, socket, NUMA node and cache domain.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/machine.hpp"

namespace shoal::detail {

// What a message crosses: the outermost level at which its two ends lie apart.
enum class Level : std::uint8_t { none, cache, numa, socket, host };
inline constexpr int level_count = 5;

// What a domain at that level is called.
constexpr std::string_view to_string(Level level) {
  constexpr std::string_view names[] = {"rank", "cache domain", "NUMA node", "socket", "host"};
  return names[static_cast<int>(level)];
}

// A tree of domains, cut into tiers. Tier 0 has the hosts, and the last has single ranks. Each tier
// between them divides some domain of the tier before. The ranks of a domain that belong to nothing
// at the next level form one more domain there.
class Domains {
 public:
  // A domain with more children than this gets a tier of groups, so that no rank of a tree has many
  // peers. Between hosts that is done only where the hosts have levels.
  static constexpr int max_children = 16;

  // `hosts` is as in `RankInfo`. It and `locations` have an entry for each rank, or are empty.
  explicit Domains(int ranks, std::span<const int> hosts = {},
                   std::span<const Location> locations = {});

  int last_tier() const { return static_cast<int>(tiers_.size()) - 1; }
  // What a message crosses between two of the tier's domains that have the same parent.
  Level level(int tier) const { return tiers_[tier].level; }
  // Whether the tier's domains are the machine's, as opposed to groups or single ranks.
  bool is_physical(int tier) const { return tiers_[tier].is_physical; }
  // The first physical tier inside the hosts, if they have levels.
  std::optional<int> outermost_tier() const;

  int count(int tier) const { return static_cast<int>(tiers_[tier].starts.size()) - 1; }
  int domain_of(int tier, int rank) const { return tiers_[tier].domains[rank]; }
  // The ranks of a domain, child after child. Children go by their lowest ranks.
  std::span<const int> ranks(int tier, int domain) const;
  // The ranks of the domain that holds `rank`.
  std::span<const int> around(int tier, int rank) const {
    return ranks(tier, domain_of(tier, rank));
  }
  // The rank's place among those.
  int index(int tier, int rank) const {
    return positions_[rank] - tiers_[tier].starts[domain_of(tier, rank)];
  }
  // The ranks of each child of the domain that holds `rank`.
  std::vector<std::span<const int>> children(int tier, int rank) const;

  Level crossing(int from, int to) const {
    for (const Tier& tier : tiers_) {
      if (tier.domains[from] != tier.domains[to]) return tier.level;
    }
    return Level::none;
  }

 private:
  struct Tier {
    Level level;
    bool is_physical;
    std::vector<int> domains;  // By rank.
    std::vector<int> starts;   // In `order_`, with the end of the last.
  };

  Tier tier_from(Level level, bool is_physical, std::vector<int> starts) const;
  void group_children(int tier);

  std::vector<int> order_;  // Of the ranks, such that each domain's are consecutive.
  std::vector<int> positions_;
  std::vector<Tier> tiers_;
};

}  // namespace shoal::detail
