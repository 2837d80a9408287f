#include "algorithms/registry.hpp"

#include <algorithm>
#include <iterator>

#include "algorithms/algorithms.hpp"

namespace shoal::detail {
namespace {

using C = Collective;
using F = Family;

// Grouped by collective. The uneven forms have only mesh: there, each count is checked by the two
// ranks that it concerns, and no choice rests on counts that ranks may disagree about.
constexpr Algorithm registry[] = {
    {C::all_reduce, F::mesh, "one-shot", mesh_all_reduce_one_shot},
    {C::all_reduce, F::mesh, "two-shot", mesh_all_reduce_two_shot},
    {C::all_reduce, F::ring, "", ring_all_reduce},
    {C::all_reduce, F::rhd, "", rhd_all_reduce},
    {C::all_reduce, F::nhr, "", nhr_all_reduce},
    {C::reduce, F::mesh, "one-shot", mesh_reduce_one_shot},
    {C::reduce, F::mesh, "two-shot", mesh_reduce_two_shot},
    {C::reduce, F::ring, "", ring_reduce},
    {C::reduce, F::rhd, "", rhd_reduce},
    {C::broadcast, F::mesh, "", mesh_broadcast},
    {C::broadcast, F::ring, "", ring_broadcast},
    {C::broadcast, F::rhd, "", rhd_broadcast},
    {C::broadcast, F::nhr, "", nhr_broadcast},
    {C::all_gather, F::mesh, "", mesh_all_gather},
    {C::all_gather, F::ring, "", ring_all_gather},
    {C::all_gather, F::rhd, "", rhd_all_gather},
    {C::all_gather, F::nhr, "", nhr_all_gather},
    {C::reduce_scatter, F::mesh, "", mesh_reduce_scatter},
    {C::reduce_scatter, F::ring, "", ring_reduce_scatter},
    {C::reduce_scatter, F::rhd, "", rhd_reduce_scatter},
    {C::reduce_scatter, F::nhr, "", nhr_reduce_scatter},
    {C::gather, F::mesh, "", mesh_gather},
    {C::scatter, F::mesh, "", mesh_scatter},
    {C::all_to_all, F::mesh, "", mesh_all_to_all},
    {C::barrier, F::mesh, "", mesh_barrier},
    {C::barrier, F::nhr, "", nhr_barrier},
    {C::all_gather_v, F::mesh, "", mesh_all_gather},
    {C::reduce_scatter_v, F::mesh, "", mesh_reduce_scatter},
    {C::all_to_all_v, F::mesh, "", mesh_all_to_all},
};

}  // namespace

std::string Algorithm::name() const {
  std::string text(to_string(family));
  if (!variant.empty()) text.append(" ").append(variant);
  return text;
}

std::span<const Algorithm> algorithms_for(Collective collective) {
  const auto matches = [&](const Algorithm& each) { return each.collective == collective; };
  const auto* first = std::find_if(std::begin(registry), std::end(registry), matches);
  return {first, std::find_if_not(first, std::end(registry), matches)};
}

}  // namespace shoal::detail
