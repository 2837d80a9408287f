#include "select/samples.hpp"

#include <algorithm>
#include <bit>

namespace shoal::detail {
namespace {

// The ranks that some algorithm keeps busiest: the root, both ends of a chain, the top of a
// binomial tree's largest full branch, and the last rank within the largest power of two.
std::set<int> representative_ranks(int ranks) {
  const int core = static_cast<int>(std::bit_floor(static_cast<unsigned>(ranks)));
  return {0, 1 % ranks, core / 2, core - 1, ranks - 1};
}

}  // namespace

std::set<int> sampled_hosts(const Domains& domains) {
  int smallest = 0;
  int largest = 0;
  for (int host = 1; host < domains.count(0); ++host) {
    const std::size_t size = domains.ranks(0, host).size();
    if (size < domains.ranks(0, smallest).size()) smallest = host;
    if (size > domains.ranks(0, largest).size()) largest = host;
  }
  std::set sampled{smallest, largest};
  sampled.merge(representative_ranks(domains.count(0)));
  for (const int rank : representative_ranks(domains.count(domains.last_tier()))) {
    sampled.insert(domains.domain_of(0, rank));
  }
  return sampled;
}

std::vector<SampledRank> sampled_ranks(const Domains& domains, int host, bool by_tier) {
  const std::span<const int> ranks = domains.ranks(0, host);
  const bool spans_hosts = domains.count(0) > 1;
  // A ring enters and leaves a host by its first and last ranks.
  const std::set<int> special = spans_hosts ? std::set{ranks.front(), std::ranges::max(ranks)}
                                            : representative_ranks(static_cast<int>(ranks.size()));
  std::vector<SampledRank> samples;
  std::vector<std::vector<int>> alike(domains.last_tier() + 1);
  for (const int rank : ranks) {
    if (special.contains(rank)) {
      samples.push_back({rank, 1});
      continue;
    }
    int tier = 0;
    while (by_tier && domains.index(tier, rank) != 0) ++tier;
    alike[tier].push_back(rank);
  }
  // A host's link decides the time between hosts, so its load must be known more closely.
  const std::size_t most = !spans_hosts ? 3 : domains.last_tier() == 1 || !by_tier ? 30 : 8;
  for (const std::vector<int>& each : alike) {
    const std::size_t taken = std::min(each.size(), most);
    for (std::size_t i = 0; i < taken; ++i) {
      samples.push_back({each[i * each.size() / taken],
                         static_cast<double>(each.size()) / static_cast<double>(taken)});
    }
  }
  return samples;
}

}  // namespace shoal::detail
