// One rank's buffers for a benchmarked call: their sizes, and what the output must hold.
#pragma once

#include <cstddef>
#include <vector>

#include "bench/cases.hpp"

namespace shoal::cli {

// Counts and offsets are in elements.
struct RankBuffers {
  // A range of the output, which must equal `source`'s input from `position` on.
  struct ExpectedRange {
    int source;  // A rank, or `Reference::reduced`.
    std::size_t position;
    std::size_t count;
  };

  RankBuffers(const Case& what, int rank, int ranks);

  std::size_t in_count = 0;
  std::size_t out_count = 0;
  // Where the input and the output start in the single buffer of an in-place call.
  std::size_t in_offset = 0;
  std::size_t out_offset = 0;
  std::vector<ExpectedRange> expected;  // They cover the output, in order.
  // The per-rank counts of the _v collectives. In-place all_to_all_v needs both to be equal.
  std::vector<std::size_t> in_parts;
  std::vector<std::size_t> out_parts;
};

}  // namespace shoal::cli
