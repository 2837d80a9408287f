// PyTorch's element types and operators in Shoal's terms.
#pragma once

#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "shoal/chip.hpp"
#include "shoal/types.hpp"

namespace shoal::pytorch {

// A complex number is a pair of floats, and a type that Shoal does not know is a run of bytes.
struct Encoding {
  explicit Encoding(at::ScalarType scalar);

  DataType type = DataType::uint8;
  std::size_t units;  // Of `type`, in one element.
  bool is_opaque = false;
};

// As Python writes it, without "torch.".
std::string name_of(at::ScalarType scalar);

struct Reduction {
  // Refuses a type or an operator that cannot be reduced. `chip` may be null.
  Reduction(const char* call, const c10d::ReduceOp& asked, at::ScalarType scalar, const Chip* chip);

  Reduce op = Reduce::sum;
  std::optional<double> factor;  // By which PREMUL_SUM multiplies the input.
};

}  // namespace shoal::pytorch
