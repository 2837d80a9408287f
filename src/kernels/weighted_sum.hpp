// The sum of rows, each times a weight, in float32. Pointers need no alignment. The bits depend on
// neither the instruction set nor the calling thread's floating-point mode.
#pragma once

#include <cstddef>
#include <span>

#include "shoal/types.hpp"

namespace shoal::detail {

struct WeightedRow {
  const std::byte* data;
  float weight;
  bool is_wide;  // It holds float32, whatever the kernel's type.
};

struct WeightedSum {
  std::span<const WeightedRow> rows;  // Added from first to last. With none, the sum is 0.
  std::byte* destination;             // May be a row of the same width, but overlaps no other.
  bool is_wide;
  std::size_t count;
};

using WeightedSumKernel = void (*)(const WeightedSum&);

// For float16, bfloat16 or float32, and the best instruction set that Highway allows at this
// moment.
WeightedSumKernel best_weighted_sum(DataType type);

}  // namespace shoal::detail
