// Where each rank's part lies in the buffers of a call.
#pragma once

#include <cstddef>
#include <span>

#include "call/checked_call.hpp"

namespace shoal::detail {

struct Extent {
  std::size_t offset = 0;
  std::size_t bytes = 0;
};

// Fills the first half of `extents` for the input and the second for the output, one for each rank.
// A buffer with only this rank's part has it at `rank`, and a call without parts has its data at 0.
void find_extents(const Call& call, const CheckedCall& checked, int rank,
                  std::span<Extent> extents);

}  // namespace shoal::detail
