#include "algorithms/registry.hpp"

#include <algorithm>
#include <iterator>

#include "algorithms/algorithms.hpp"
#include "schedule/domains.hpp"

namespace shoal::detail {
namespace {

using C = Collective;
using F = Family;

template <Collective collective, BuildSchedule inner>
Schedule over_hosts(RankInfo info) {
  return hierarchical(collective, inner, info);
}

template <Collective collective, BuildSchedule inner>
constexpr Algorithm hierarchy(std::string_view variant) {
  return {collective, F::hierarchical,     variant, over_hosts<collective, inner>, nullptr,
          {},         Scope::several_hosts};
}

template <Collective collective, BuildSchedule mesh, BuildSchedule nhr>
constexpr Algorithm concurrent() {
  return {collective,
          F::concurrent_mesh_nhr,
          "",
          over_hosts<collective, mesh>,
          over_hosts<collective, nhr>,
          {F::mesh, F::nhr},
          Scope::several_hosts};
}

template <BuildSchedule build>
Schedule with_domains(RankInfo info) {
  std::optional<Domains> flat;
  if (info.domains == nullptr) info.domains = &flat.emplace(info.size);
  return build(info);
}

template <BuildSchedule build>
constexpr Algorithm in_deep_host(Collective collective, std::string_view variant,
                                 Order order = Order::of_family) {
  return {collective, F::hierarchical,      variant, with_domains<build>, nullptr,
          {},         Scope::one_deep_host, order};
}

template <BuildSchedule build>
constexpr Algorithm over_levels(Collective collective, std::string_view variant,
                                Order order = Order::of_family) {
  Algorithm algorithm = in_deep_host<build>(collective, variant, order);
  algorithm.scope = Scope::one_host_of_levels;
  return algorithm;
}

template <BuildSchedule build>
constexpr Algorithm one_tree(Collective collective, std::string_view variant,
                             Order order = Order::of_family) {
  Algorithm algorithm = in_deep_host<build>(collective, variant, order);
  algorithm.is_one_tree = true;
  return algorithm;
}

constexpr Algorithm crossing_least(Algorithm algorithm) {
  algorithm.crosses_least = true;
  return algorithm;
}

// Grouped by collective. The uneven forms have only mesh: there, each count is checked by the two
// ranks that it concerns, and no choice rests on counts that ranks may disagree about.
constexpr Algorithm registry[] = {
    {C::all_reduce, F::mesh, "one-shot", mesh_all_reduce_one_shot},
    {C::all_reduce, F::mesh, "two-shot", mesh_all_reduce_two_shot},
    {C::all_reduce, F::mesh, "star", mesh_all_reduce_star},
    {C::all_reduce, F::ring, "", ring_all_reduce},
    {C::all_reduce, F::rhd, "", rhd_all_reduce},
    {C::all_reduce, F::nhr, "", nhr_all_reduce},
    hierarchy<C::all_reduce, nhr_all_reduce>("nhr"),
    hierarchy<C::all_reduce, rhd_all_reduce>("rhd"),
    hierarchy<C::all_reduce, ring_all_reduce>("ring"),
    hierarchy<C::all_reduce, mesh_all_reduce_two_shot>("mesh"),
    hierarchy<C::all_reduce, mesh_all_reduce_one_shot>("one-shot"),
    concurrent<C::all_reduce, mesh_all_reduce_two_shot, nhr_all_reduce>(),
    crossing_least(one_tree<tree_all_reduce>(C::all_reduce, "tree")),
    crossing_least(over_levels<tree_all_reduce_two_shot>(C::all_reduce, "two-shot")),
    one_tree<gather_all_reduce>(C::all_reduce, "gather", Order::one_step),
    in_deep_host<leaders_all_reduce>(C::all_reduce, "leaders", Order::one_step),
    over_levels<direct_all_reduce>(C::all_reduce, "direct", Order::one_step),
    crossing_least(over_levels<chain_all_reduce>(C::all_reduce, "chain", Order::handed_on)),
    crossing_least(over_levels<chain_all_reduce_star>(C::all_reduce, "star", Order::handed_on)),
    crossing_least(over_levels<pipeline_all_reduce>(C::all_reduce, "pipeline", Order::handed_on)),
    {C::reduce, F::mesh, "one-shot", mesh_reduce_one_shot},
    {C::reduce, F::mesh, "two-shot", mesh_reduce_two_shot},
    {C::reduce, F::ring, "", ring_reduce},
    {C::reduce, F::rhd, "", rhd_reduce},
    hierarchy<C::reduce, rhd_reduce>("rhd"),
    hierarchy<C::reduce, ring_reduce>("ring"),
    hierarchy<C::reduce, mesh_reduce_one_shot>("mesh"),
    one_tree<tree_reduce>(C::reduce, "tree"),
    one_tree<gather_reduce>(C::reduce, "gather", Order::one_step),
    over_levels<chain_reduce>(C::reduce, "chain", Order::handed_on),
    {C::broadcast, F::mesh, "", mesh_broadcast},
    {C::broadcast, F::ring, "", ring_broadcast},
    {C::broadcast, F::rhd, "", rhd_broadcast},
    {C::broadcast, F::nhr, "", nhr_broadcast},
    hierarchy<C::broadcast, nhr_broadcast>("nhr"),
    hierarchy<C::broadcast, rhd_broadcast>("rhd"),
    hierarchy<C::broadcast, ring_broadcast>("ring"),
    hierarchy<C::broadcast, mesh_broadcast>("mesh"),
    crossing_least(over_levels<tree_broadcast>(C::broadcast, "tree")),
    {C::all_gather, F::mesh, "", mesh_all_gather},
    {C::all_gather, F::ring, "", ring_all_gather},
    {C::all_gather, F::rhd, "", rhd_all_gather},
    {C::all_gather, F::nhr, "", nhr_all_gather},
    hierarchy<C::all_gather, nhr_all_gather>("nhr"),
    hierarchy<C::all_gather, rhd_all_gather>("rhd"),
    hierarchy<C::all_gather, ring_all_gather>("ring"),
    hierarchy<C::all_gather, mesh_all_gather>("mesh"),
    concurrent<C::all_gather, mesh_all_gather, nhr_all_gather>(),
    crossing_least(over_levels<tree_all_gather>(C::all_gather, "tree")),
    {C::reduce_scatter, F::mesh, "", mesh_reduce_scatter},
    {C::reduce_scatter, F::ring, "", ring_reduce_scatter},
    {C::reduce_scatter, F::rhd, "", rhd_reduce_scatter},
    {C::reduce_scatter, F::nhr, "", nhr_reduce_scatter},
    hierarchy<C::reduce_scatter, nhr_reduce_scatter>("nhr"),
    hierarchy<C::reduce_scatter, rhd_reduce_scatter>("rhd"),
    hierarchy<C::reduce_scatter, ring_reduce_scatter>("ring"),
    hierarchy<C::reduce_scatter, mesh_reduce_scatter>("mesh"),
    concurrent<C::reduce_scatter, mesh_reduce_scatter, nhr_reduce_scatter>(),
    over_levels<tree_reduce_scatter>(C::reduce_scatter, "tree"),
    over_levels<chain_reduce_scatter>(C::reduce_scatter, "chain", Order::handed_on),
    {C::gather, F::mesh, "", mesh_gather},
    {C::scatter, F::mesh, "", mesh_scatter},
    {C::all_to_all, F::mesh, "", mesh_all_to_all},
    // A barrier is a reduction of nothing: no rank can finish before all have begun.
    {C::barrier, F::mesh, "", mesh_all_reduce_one_shot},
    {C::barrier, F::mesh, "star", mesh_all_reduce_star},
    {C::barrier, F::nhr, "", nhr_reduce_scatter},
    hierarchy<C::barrier, nhr_reduce_scatter>("nhr"),
    hierarchy<C::barrier, mesh_all_reduce_one_shot>("mesh"),
    one_tree<tree_all_reduce>(C::barrier, "tree"),
    {C::all_gather_v, F::mesh, "", mesh_all_gather},
    {C::reduce_scatter_v, F::mesh, "", mesh_reduce_scatter},
    {C::all_to_all_v, F::mesh, "", mesh_all_to_all},
};

constexpr bool fits_a_signature(const Algorithm& algorithm) {
  return std::ranges::count(registry, algorithm.collective, &Algorithm::collective) <=
         std::ptrdiff_t{max_algorithms};
}
static_assert(std::ranges::all_of(registry, fits_a_signature));

}  // namespace

std::string Algorithm::name() const {
  std::string text(to_string(family));
  if (!variant.empty()) text.append(" ").append(variant);
  return text;
}

std::span<const Algorithm> all_algorithms() { return registry; }

std::span<const Algorithm> algorithms_for(Collective collective) {
  const auto matches = [&](const Algorithm& each) { return each.collective == collective; };
  const auto* first = std::find_if(std::begin(registry), std::end(registry), matches);
  return {first, std::find_if_not(first, std::end(registry), matches)};
}

const Algorithm& quantized_all_reduce() {
  return *std::ranges::find_if(algorithms_for(C::all_reduce), [](const Algorithm& each) {
    return each.family == F::hierarchical && each.variant == "mesh";
  });
}

}  // namespace shoal::detail
