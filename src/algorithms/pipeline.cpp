// Pipeline: a reduction in rank order in which no input leaves its innermost domain.
//
// It is for domains of consecutive ranks. Each reduces its own ranks onto the partial result of the
// domain before. The slices go down that chain in batches, one round apart, so that the domains
// work at the same time. Within a batch, each of a domain's ranks reduces one slice.
#include <algorithm>
#include <utility>

#include "algorithms/algorithms.hpp"
#include "algorithms/tree.hpp"
#include "base/partials.hpp"

namespace shoal::detail {
namespace {

int smallest_domain(const Domains& domains, int tier) {
  std::size_t least = domains.ranks(tier, 0).size();
  for (int domain = 1; domain < domains.count(tier); ++domain) {
    least = std::min(least, domains.ranks(tier, domain).size());
  }
  return static_cast<int>(least);
}

// The innermost tier whose domains are runs of ranks. A partial result may be as large as two
// inputs, so it is not worth handing on for one rank.
std::optional<int> tier_of_runs(RankInfo info) {
  const Domains& domains = *info.domains;
  for (int rank = 0; rank < info.size; ++rank) {
    if (domains.index(0, rank) != rank) return std::nullopt;
  }
  for (int tier = domains.last_tier(); tier > 0; --tier) {
    if (domains.is_physical(tier) && smallest_domain(domains, tier) > 1) return tier;
  }
  return std::nullopt;
}

}  // namespace

Schedule pipeline_all_reduce(RankInfo info) {
  const std::optional<int> tier = tier_of_runs(info);
  if (!tier || !partials_are_exact(info.partial_width)) return chain_all_reduce(info);
  const Domains& domains = *info.domains;
  const int own = domains.domain_of(*tier, info.rank);
  const int last = domains.count(*tier) - 1;
  const int rails = smallest_domain(domains, *tier);
  const int batches = info.size / rails;
  const int rail = domains.index(*tier, info.rank);
  const auto reducer = [&](int domain, int on_rail) {
    return domains.ranks(*tier, domain)[on_rail];
  };

  std::vector<StepOperand> sources;
  if (own > 0 && rail < rails) sources.push_back(peer(reducer(own - 1, rail), /*partial=*/true));
  for (const int rank : domains.ranks(*tier, own)) {
    sources.push_back(rank == info.rank ? input : peer(rank));
  }

  ScheduleBuilder steps(batches * rails);
  for (int round = 0; round < batches + last; ++round) {
    steps.next_round();
    const int batch = round - own;
    if (own < last && rail < rails && batch > 0 && batch <= batches) {
      steps.copy({(batch - 1) * rails + rail}, accumulator, peer(reducer(own + 1, rail)));
    }
    if (batch < 0 || batch >= batches) continue;
    for (int turn = 1; turn <= rails; ++turn) {
      const int other = (rail + turn) % rails;
      if (other != rail) steps.copy({batch * rails + other}, input, peer(reducer(own, other)));
    }
    if (rail >= rails) continue;
    steps.reduce({batch * rails + rail}, sources, own == last ? output : accumulator, own == last);
  }

  std::vector<int> owners(std::size_t{1} * batches * rails);
  for (int slice = 0; slice < batches * rails; ++slice)
    owners[slice] = reducer(last, slice % rails);
  Tree(info, std::move(owners)).spread(steps, output);
  return steps.finish();
}

}  // namespace shoal::detail
