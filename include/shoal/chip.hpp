// The limits of Ascend chips, which `SHOAL_SOC` asks the Ascend interfaces and the PyTorch backend
// to enforce, so that what passes here is not refused on the hardware.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "shoal/export.hpp"
#include "shoal/types.hpp"

namespace shoal {

/// Each check throws `unsupported`, with a sentence that starts with `call` and names the chip.
struct SHOAL_API Chip {
  /// The chip that `SHOAL_SOC` names now, or null if it is unset. Throws on an unknown name.
  static const Chip* from_environment();

  void check_reduces(std::string_view call, DataType type) const;
  /// `part` has the sizes of one rank's input, and `contiguous` is about all of the tensors.
  void check_all_gather_add(std::string_view call, DataType type,
                            std::span<const std::int64_t> part, int ranks, bool contiguous) const;

  std::string_view name;
  bool reduces_uint64_and_float64;
  bool has_all_gather_add;
};

}  // namespace shoal
