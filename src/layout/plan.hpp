// Makes an operator's plan from a sharding of its rule's factors, and finds the cheapest plan.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "layout/binding.hpp"
#include "layout/pieces.hpp"

namespace shoal::layouts {

struct Assignment {
  // One for each factor, in that factor's indices. Empty for a factor that follows another.
  std::vector<Sharding> shardings;
  // The inputs that stay partial through the operator, over which axes and by which reduction.
  std::vector<int> partial_inputs{};
  Axes partial_axes{};
  Reduce partial_op = Reduce::sum;
};

// The sharding that an input's dimension implies for its major factor. If a boundary between shards
// is no multiple of `stride`, the result is plain chunks.
Sharding factor_sharding(const TensorSpec& input, int dimension, std::int64_t stride);

// Returns nothing if the outputs would be partial by two different reductions.
std::optional<OperatorPlan> make_plan(const BoundRule& rule, std::span<const TensorSpec> inputs,
                                      Assignment assignment);

// Returns the cheapest plan that the policy allows, or throws why there is none.
OperatorPlan choose_plan(const BoundRule& rule, std::span<const TensorSpec> inputs, Policy policy);

}  // namespace shoal::layouts
