// From a choice of how each factor is sharded to the plan that follows from it.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "layout/binding.hpp"
#include "layout/pieces.hpp"

namespace shoal::layouts {

struct Assignment {
  // For each factor, in its own units. Those that follow another are left empty.
  std::vector<Sharding> shardings;
  // The partial values that pass through: of which inputs, over which axes and by which operator.
  std::vector<int> partial_inputs{};
  Axes partial_axes{};
  Reduce partial_op = Reduce::sum;
};

// How an input's dimension shards its major factor. In chunks, if its cuts fall within the minors.
Sharding factor_sharding(const TensorSpec& input, int dimension, std::int64_t stride);

// None if the outputs would be partial by two operators.
std::optional<OperatorPlan> make_plan(const BoundRule& rule, std::span<const TensorSpec> inputs,
                                      Assignment assignment);

// The cheapest plan that the policy allows, or a refusal.
OperatorPlan choose_plan(const BoundRule& rule, std::span<const TensorSpec> inputs, Policy policy);

}  // namespace shoal::layouts
