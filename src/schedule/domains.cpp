#include "schedule/domains.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <utility>

namespace shoal::detail {
namespace {

constexpr int children_in_a_group = 8;
constexpr std::array levels{Level::host, Level::socket, Level::numa, Level::cache};

// For each of `levels`, the lowest rank of a rank's domain. A domain ends where its parent does,
// even if a cache spans two NUMA nodes or a node two sockets.
using Path = std::array<int, levels.size()>;

std::vector<Path> paths_of(int ranks, std::span<const int> hosts,
                           std::span<const Location> locations) {
  std::vector<Path> paths(ranks);
  std::array<std::map<std::pair<int, int>, int>, levels.size()> lowest;
  for (int rank = 0; rank < ranks; ++rank) {
    const Location at = locations.empty() ? Location() : locations[rank];
    const Path names{hosts.empty() ? 0 : hosts[rank], at.socket, at.node, at.cache};
    for (std::size_t level = 0; level < levels.size(); ++level) {
      const int parent = level == 0 ? 0 : paths[rank][level - 1];
      paths[rank][level] = lowest[level].try_emplace({parent, names[level]}, rank).first->second;
    }
  }
  return paths;
}

}  // namespace

Domains::Domains(int ranks, std::span<const int> hosts, std::span<const Location> locations)
    : order_(ranks), positions_(ranks) {
  const std::vector<Path> paths = paths_of(ranks, hosts, locations);
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](int rank) -> const Path& { return paths[rank]; });
  for (int position = 0; position < ranks; ++position) positions_[order_[position]] = position;

  const auto add_tier = [&](Level level, bool is_physical, auto domain_of) {
    std::vector<int> starts{0};
    for (int at = 1; at <= ranks; ++at) {
      if (at == ranks || domain_of(order_[at]) != domain_of(order_[at - 1])) starts.push_back(at);
    }
    if (!tiers_.empty() && starts.size() == tiers_.back().starts.size()) return;
    tiers_.push_back(tier_from(level, is_physical, std::move(starts)));
  };
  for (std::size_t level = 0; level < levels.size(); ++level) {
    add_tier(levels[level], true, [&](int rank) { return paths[rank][level]; });
  }
  add_tier(Level::none, false, [](int rank) { return rank; });

  if (count(0) > 1 && !outermost_tier()) return;
  for (int tier = last_tier() - 1; tier >= 0; --tier) group_children(tier);
}

Domains::Tier Domains::tier_from(Level level, bool is_physical, std::vector<int> starts) const {
  std::vector<int> domains(order_.size());
  for (int domain = 0; domain + 1 < std::ssize(starts); ++domain) {
    for (int at = starts[domain]; at < starts[domain + 1]; ++at) domains[order_[at]] = domain;
  }
  return {level, is_physical, std::move(domains), std::move(starts)};
}

void Domains::group_children(int tier) {
  for (;;) {
    std::vector<int> starts;
    for (int domain = 0; domain < count(tier); ++domain) {
      const auto all = children(tier, ranks(tier, domain).front());
      const auto size = std::ssize(all);
      const auto groups = size <= max_children ? 1 : (size - 1) / children_in_a_group + 1;
      for (std::ptrdiff_t group = 0; group < groups; ++group) {
        starts.push_back(positions_[all[group * size / groups].front()]);
      }
    }
    if (std::ssize(starts) == count(tier)) return;
    starts.push_back(static_cast<int>(order_.size()));
    tiers_.insert(tiers_.begin() + tier + 1, tier_from(level(tier + 1), false, std::move(starts)));
  }
}

std::optional<int> Domains::outermost_tier() const {
  for (int tier = 1; tier <= last_tier(); ++tier) {
    if (is_physical(tier)) return tier;
  }
  return std::nullopt;
}

std::span<const int> Domains::ranks(int tier, int domain) const {
  const std::vector<int>& starts = tiers_[tier].starts;
  return std::span(order_).subspan(starts[domain], starts[domain + 1] - starts[domain]);
}

std::vector<std::span<const int>> Domains::children(int tier, int rank) const {
  const std::span<const int> all = around(tier, rank);
  std::vector<std::span<const int>> found;
  for (int child = domain_of(tier + 1, all.front()); child <= domain_of(tier + 1, all.back());
       ++child) {
    found.push_back(ranks(tier + 1, child));
  }
  return found;
}

}  // namespace shoal::detail
