// Facts about each collective that several layers need.
#pragma once

#include "shoal/types.hpp"

namespace shoal::detail {

inline constexpr int max_ranks = 65536;
// No machine has this many, and no product of a count and a type's size can overflow.
inline constexpr std::size_t max_elements = std::size_t{1} << 56;

constexpr bool reduces(Collective c) {
  return c == Collective::all_reduce || c == Collective::reduce ||
         c == Collective::reduce_scatter || c == Collective::reduce_scatter_v;
}

constexpr bool has_root(Collective c) {
  return c == Collective::reduce || c == Collective::broadcast || c == Collective::gather ||
         c == Collective::scatter;
}

constexpr bool is_uneven(Collective c) {
  return c == Collective::all_gather_v || c == Collective::reduce_scatter_v ||
         c == Collective::all_to_all_v;
}

constexpr bool is_transfer(Collective c) { return c == Collective::send || c == Collective::recv; }

// Whether the data is one part per rank. Otherwise an algorithm may slice it as it likes.
constexpr bool has_parts(Collective c) {
  return c == Collective::all_gather || c == Collective::reduce_scatter ||
         c == Collective::gather || c == Collective::scatter || c == Collective::all_to_all ||
         is_uneven(c);
}

}  // namespace shoal::detail
