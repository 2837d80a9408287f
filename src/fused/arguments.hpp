// Checks a fused call's arguments, before anything is sent.
#pragma once

#include <cstddef>

#include "shoal/call.hpp"

namespace shoal::detail {

// The collective within a fused call.
struct InnerCollective {
  std::size_t in_count;
  std::size_t out_count;
  std::size_t row_length;  // On which ranks must agree, or 0.
  bool in_place;           // Its input is overwritten, no sooner than its output would be.
  int thread_limit = 1;    // The caller's, since any thread may compute the product.
};

// Throws an error that names the fault.
InnerCollective check_fused(const Call& call, int rank, int size);

}  // namespace shoal::detail
