#pragma once

#include <acl/acl.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/types.hpp"

namespace shoal::ascend {

using Sizes = std::vector<std::int64_t>;

// As "[240, 256]".
std::string text_of(const Sizes& sizes);

// What an `aclTensor` describes. It owns no memory, and never changes.
struct Tensor {
  static constexpr std::string_view kind = "tensor";

  bool is_contiguous() const;
  // Whether it is a matrix whose transpose is contiguous.
  bool is_transposed() const;

  Sizes sizes;
  Sizes strides;
  Output elements;  // From the first on. They lie end to end only in those two cases.
};

}  // namespace shoal::ascend
