// The object behind an `aclTensor`.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/types.hpp"

namespace shoal::ascend {

using Sizes = std::vector<std::int64_t>;

// Formats sizes as "[240, 256]".
std::string text_of(const Sizes& sizes);

// It owns no memory, and never changes.
struct TensorView {
  static constexpr std::string_view kind = "tensor";

  bool is_contiguous() const;
  // Whether it is a matrix whose transpose is contiguous.
  bool is_transposed() const;

  Sizes sizes;
  Sizes strides;
  Output elements;  // Meaningful as a buffer only if it is contiguous or transposed.
};

}  // namespace shoal::ascend
