// Binds a parsed rule to the shapes and arguments of one call.
#pragma once

#include <vector>

#include "layout/operator_call.hpp"
#include "layout/rule_parser.hpp"

namespace shoal::layouts {

// A name in a rule, with its length in this call. A dimension is a product of factors, as in
// einops, and dimensions that share a factor are sharded alike.
struct Factor {
  std::string name;
  std::int64_t length = -1;
  Role role{};
  // The factor whose sharding decides this one's, or -1: a slice follows its source, and a part of
  // a concatenation follows the result.
  int follows = -1;
  std::optional<OperatorPlan::Range> slice{};
  std::vector<int> parts{};  // Of a concatenation.
  bool allows_segments = true;
};

struct BoundRule {
  // Only a dimension's major (outermost) factor can be sharded.
  struct Dimension {
    bool operator==(const Dimension&) const = default;
    int factor = -1;          // -1 for a dimension of length 1 that is broadcast.
    std::int64_t stride = 1;  // The product of the minor factors.
  };
  using Tensor = std::vector<Dimension>;

  Extents shape(const Tensor& tensor) const;

  // The factor that `factor` follows, or else itself.
  int leader_of(int factor) const {
    return factor >= 0 && factors[factor].follows >= 0 ? factors[factor].follows : factor;
  }
  std::vector<Factor> factors;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::vector<OperatorPlan::Merge> merges;  // Without their mesh axes, which the plan adds.
  std::vector<Linearity> linear;
  std::vector<int> biases;
  std::vector<int> indices;
};

BoundRule bind_rule(const ParsedRule& rule, const OperatorCall& call);

}  // namespace shoal::layouts
