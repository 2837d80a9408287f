#include "chip.hpp"

#include <cstdlib>

#include "errors.hpp"

namespace shoal::pytorch {

const Chip* Chip::from_environment() {
  static constexpr Chip chips[] = {
      {"Ascend910B", false}, {"Ascend910_93", false}, {"Ascend950", true}};
  const char* name = std::getenv("SHOAL_SOC");
  if (name == nullptr || *name == '\0') return nullptr;
  std::string valid;
  for (const Chip& chip : chips) {
    if (chip.name == name) return &chip;
    valid += c10::str(valid.empty() ? "" : ", ", chip.name);
  }
  fail(ErrorCode::invalid_argument, '"', name, "\" is not a valid SHOAL_SOC. Choose from ", valid,
       ".");
}

void Chip::check_reduces(const char* call, DataType type) const {
  const bool is_wide = type == DataType::uint64 || type == DataType::float64;
  const bool is_signed = type <= DataType::int64 || is_float(type);
  if (is_wide ? reduces_uint64_and_float64 : is_signed) return;
  refuse(call, name, ", which SHOAL_SOC names, cannot reduce ", to_string(type),
         is_wide ? ". That takes Ascend950" : "");
}

}  // namespace shoal::pytorch
