// What a collective means for one rank: the size of its buffers, and where its output comes from.
#pragma once

#include <cstddef>
#include <vector>

#include "bench/cases.hpp"

namespace shoal::cli {

// All in elements.
struct Shape {
  // A run of the output, equal to `source`'s input from `position` on. The runs lie end to end.
  struct Run {
    int source;  // A rank, or `Reference::reduced`.
    std::size_t position;
    std::size_t count;
  };

  Shape(const Case& what, int rank, int ranks);

  std::size_t in_count = 0;
  std::size_t out_count = 0;
  // Where each lies in the one buffer of a call in place.
  std::size_t in_offset = 0;
  std::size_t out_offset = 0;
  std::vector<Run> runs;
  // Of the uneven forms. all_to_all_v has the same ones on both sides, as it must in place.
  std::vector<std::size_t> in_parts;
  std::vector<std::size_t> out_parts;
};

}  // namespace shoal::cli
