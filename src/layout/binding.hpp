// A rule bound to the shapes of one call. Each name has become a factor with a length.
#pragma once

#include <span>
#include <vector>

#include "layout/request.hpp"
#include "layout/syntax.hpp"

namespace shoal::layouts {

struct Factor {
  std::string name;
  std::int64_t length = -1;
  Role role{};
  // For a slice, the factor that it is cut from. For an input of a concatenation, the whole.
  int follows = -1;
  std::optional<OperatorPlan::Range> slice{};
  std::vector<int> parts{};
  bool allows_segments = true;
};

struct BoundRule {
  // Only a dimension's major factor can be sharded. It has none if its length is 1 by broadcasting.
  struct Dimension {
    int factor = -1;
    std::int64_t stride = 1;  // The product of the minor factors.
  };
  using Tensor = std::vector<Dimension>;

  Extents shape(const Tensor& tensor) const;

  std::vector<Factor> factors;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  // Their axes are left empty.
  std::vector<OperatorPlan::Merge> merges;
  std::vector<Linearity> linear;
  std::vector<int> biases;
  std::vector<int> indices;
};

BoundRule bind_rule(const Syntax& rule, const Request& request);

}  // namespace shoal::layouts
