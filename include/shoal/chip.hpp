// The limits of Ascend chips. If `SHOAL_SOC` names a chip, the Ascend interfaces and the PyTorch
// backend enforce its limits, so that a program which passes here is not refused on the hardware.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "shoal/export.hpp"
#include "shoal/moe.hpp"
#include "shoal/types.hpp"

namespace shoal {

/// A failed check throws `unsupported`, with a message that starts with `call` and names the chip.
/// No call blocks, and any thread may make them.
struct SHOAL_API Chip {
  /// The chip that `SHOAL_SOC` names now, or null if it is unset. A family's name stands for one of
  /// its chips. Throws on an unknown name.
  static const Chip* from_environment();
  /// That chip's name, or else a default one, since programs choose their code by it.
  static const char* reported_name();

  void check_reduces(std::string_view call, DataType type) const;
  /// `part` is the shape of one rank's input. `contiguous` says whether all of the tensors are.
  void check_all_gather_add(std::string_view call, DataType type,
                            std::span<const std::int64_t> part, int ranks, bool contiguous) const;
  /// For dispatch and combine, on one rank's tokens.
  void check_moe(std::string_view call, DataType type, const ExpertChoices& choices,
                 std::size_t hidden, const Experts& experts) const;

  struct MoeLimits {
    std::size_t max_tokens = SIZE_MAX;
    std::size_t min_hidden = 0;
    std::size_t max_hidden = SIZE_MAX;
    std::size_t hidden_multiple = 1;
    std::size_t max_shared_experts = SIZE_MAX;
  };

  std::string_view name;
  bool reduces_uint64_and_float64;
  bool has_all_gather_add;
  MoeLimits moe;
};

}  // namespace shoal
