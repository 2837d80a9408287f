#pragma once

#include <string_view>

#include "shoal/types.hpp"

namespace shoal::pytorch {

// The Ascend chip whose limits SHOAL_SOC asks to enforce.
struct Chip {
  // Null if there is none. Throws on an unknown name.
  static const Chip* from_environment();

  void check_reduces(const char* call, DataType type) const;

  std::string_view name;
  bool reduces_uint64_and_float64;
};

}  // namespace shoal::pytorch
