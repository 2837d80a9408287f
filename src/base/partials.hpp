// The width in which a reduction of several steps stores and sends its partial results.
#pragma once

#include "shoal/types.hpp"

namespace shoal::detail {

// The size of a partial result as a multiple of an element's, or 0 where it is simply an element.
//
// 16-bit floats are kept in float32, so that they are rounded once. The sum behind an average must
// not overflow: integers are kept in a type that holds the sum of 65,536 ranks, and floats are
// scaled down by a power of two.
constexpr int partial_width(DataType type, Reduce op) {
  if (is_float(type) && size_of(type) == 2) return op == Reduce::min || op == Reduce::max ? 0 : 2;
  if (op != Reduce::avg) return 0;
  return is_float(type) ? 1 : size_of(type) == 1 ? 4 : 2;
}

// Whether a reduction in rank order gets the same bits in several steps as in one. Scaling loses
// the smallest values of floats that have no wider form, and only theirs have a width of 1.
constexpr bool partials_are_exact(int width) { return width != 1; }

// Whether the order of a reduction can change its bits.
constexpr bool needs_order(DataType type, Reduce op) {
  return is_float(type) && op != Reduce::min && op != Reduce::max;
}

}  // namespace shoal::detail
