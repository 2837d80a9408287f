#include "layout/plan.hpp"

#include <array>

#include "layout/step_transfers.hpp"
#include "layout/text.hpp"

namespace shoal {
namespace layouts {
namespace {

Sharding scaled(const Mesh& mesh, const Sharding& sharding, std::int64_t length,
                std::int64_t stride) {
  if (stride == 1 || sharding.axes.empty()) return sharding;
  Pieces pieces = Pieces::of(mesh, sharding, length);
  for (std::int64_t& bound : pieces.bounds) bound *= stride;
  return pieces.sharding(mesh, sharding.axes);
}

// The sharding of a slice, if each rank keeps the elements of it that it holds.
Sharding sliced(const Mesh& mesh, const Sharding& sharding, std::int64_t length,
                const OperatorPlan::Range& slice) {
  Pieces pieces = Pieces::of(mesh, sharding, length);
  for (std::int64_t& bound : pieces.bounds) {
    bound = divide_up(std::clamp(bound, slice.start, slice.stop) - slice.start, slice.step);
  }
  return pieces.sharding(mesh, sharding.axes);
}

// Each part keeps its own cuts if it has the result's axes, and becomes segments of the result.
void concatenate(const BoundRule& rule, std::span<const TensorSpec> inputs, int whole,
                 std::vector<Sharding>& shardings) {
  const Mesh& mesh = inputs[0].layout.mesh();
  const Axes axes = shardings[whole].axes;
  for (const int part : rule.factors[whole].parts) shardings[part] = {axes};
  for (int input = 0; input < count_of(inputs); ++input) {
    for (int dimension = 0; dimension < count_of(rule.inputs[input]); ++dimension) {
      const auto [factor, stride] = rule.inputs[input][dimension];
      if (factor < 0 || rule.factors[factor].follows != whole) continue;
      Sharding own = factor_sharding(inputs[input], dimension, stride);
      if (own.axes == axes) shardings[factor] = std::move(own);
    }
  }
  Pieces all{shard_count(mesh, axes), {0}};
  for (const int part : rule.factors[whole].parts) {
    const Pieces pieces = Pieces::of(mesh, shardings[part], rule.factors[part].length);
    const std::int64_t start = all.bounds.back();
    for (int index = 0; index < pieces.count(); ++index) {
      all.bounds.push_back(start + pieces.piece(index).stop);
    }
  }
  shardings[whole] = all.sharding(mesh, axes);
}

void shard_followers(const BoundRule& rule, std::span<const TensorSpec> inputs,
                     std::vector<Sharding>& shardings) {
  for (int number = 0; number < count_of(rule.factors); ++number) {
    const Factor& factor = rule.factors[number];
    if (factor.slice && !shardings[factor.follows].axes.empty()) {
      shardings[number] = sliced(inputs[0].layout.mesh(), shardings[factor.follows],
                                 rule.factors[factor.follows].length, *factor.slice);
    } else if (!factor.parts.empty() && !shardings[number].axes.empty()) {
      concatenate(rule, inputs, number, shardings);
    }
  }
}

// The widest float type of the inputs, or else their widest type.
DataType result_type(std::span<const TensorSpec> inputs) {
  const auto score = [](const TensorSpec& x) {
    return x.type == DataType::boolean ? 0 : size_of(x.type) + (is_float(x.type) ? 8 : 0);
  };
  return std::ranges::max_element(inputs, {}, score)->type;
}

int dimension_with(const BoundRule::Tensor& tensor, int factor) {
  const auto found = std::ranges::find(tensor, factor, &BoundRule::Dimension::factor);
  return static_cast<int>(found - tensor.begin());
}

void add_ranges(const BoundRule& rule, OperatorPlan& plan) {
  for (const BoundRule::Tensor& output : rule.outputs) {
    for (const BoundRule::Dimension& dimension : output) {
      if (dimension.factor < 0 || !rule.factors[dimension.factor].slice) continue;
      const Factor& factor = rule.factors[dimension.factor];
      plan.ranges.push_back(*factor.slice);
      plan.ranges.back().dimension = dimension_with(rule.inputs[0], factor.follows);
    }
  }
  if (!plan.ranges.empty() && plan.ranges.size() != rule.outputs.size()) {
    refuse("where a rule slices, each output must have just one slice.");
  }
}

void add_reductions(const BoundRule& rule, const Assignment& assignment, OperatorPlan& plan) {
  Extents averaged;
  bool divides = false;
  for (int number = 0; number < count_of(rule.factors); ++number) {
    const Factor& factor = rule.factors[number];
    const bool sharded = !assignment.shardings[number].axes.empty();
    if (factor.role.masked && sharded)
      plan.masked_dimension = dimension_with(rule.inputs[0], number);
    if (factor.role.op != Reduce::avg) continue;
    averaged.push_back(factor.length);
    divides = divides || sharded;
  }
  if (divides) plan.divisor = element_count(averaged);
}

// Adds what depends on the input's layout: the mesh axes, and the size of a summary.
OperatorPlan::Merge with_layout(OperatorPlan::Merge merge, const TensorSpec& input) {
  Extents longest;
  for (const int dimension : merge.dimensions) {
    const Axes& axes = input.layout.dimensions()[dimension].axes;
    for (const int axis : nontrivial_axes(input.layout.mesh(), axes)) merge.axes.push_back(axis);
    longest.push_back(Pieces::of(input, dimension).longest());
  }
  merge.count = std::min(merge.count, element_count(longest));
  constexpr std::array<std::int64_t, 7> words = {0, 2, 1, 2, 4, 1, 2};  // For each `Summary`.
  merge.bytes_per_row = 8 * words[static_cast<int>(merge.summary)] +
                        merge.count * static_cast<std::int64_t>(size_of(input.type) + 8);
  return merge;
}

std::int64_t merge_bytes_received(const OperatorPlan& plan, int rank) {
  std::int64_t bytes = 0;
  for (std::size_t merge = 0; merge < plan.merges.size(); ++merge) {
    const int peers = shard_count(plan.inputs[0].to.layout.mesh(), plan.merges[merge].axes) - 1;
    if (peers > 0) bytes += peers * plan.summary_bytes(merge, rank);
  }
  return bytes;
}

void add_costs(OperatorPlan& plan) {
  for (const Redistribution& input : plan.inputs) {
    for (const Redistribution::Step& step : input.steps) {
      if (step.collective) plan.collectives.push_back(*step.collective);
    }
  }
  for (const OperatorPlan::Merge& merge : plan.merges) {
    if (!merge.axes.empty()) plan.collectives.push_back(Collective::all_gather);
  }
  if (plan.collectives.empty()) return;
  const std::vector<int>& ranks = plan.inputs[0].to.layout.mesh().ranks();
  Extents bytes;
  for (const int rank : ranks) bytes.push_back(merge_bytes_received(plan, rank));
  for (const Redistribution& input : plan.inputs) add_bytes_received(input, bytes);
  plan.bytes_received = std::ranges::max(bytes);
}

}  // namespace

Sharding factor_sharding(const TensorSpec& input, int dimension, std::int64_t stride) {
  const Sharding& sharding = input.layout.dimensions()[dimension];
  if (stride == 1 || sharding.axes.empty()) return sharding;
  Pieces pieces = Pieces::of(input, dimension);
  for (std::int64_t& bound : pieces.bounds) {
    if (stride == 0 || bound % stride != 0) return {sharding.axes};
    bound /= stride;
  }
  return pieces.sharding(input.layout.mesh(), sharding.axes);
}

std::optional<OperatorPlan> make_plan(const BoundRule& rule, std::span<const TensorSpec> inputs,
                                      Assignment assignment) {
  const Mesh& mesh = inputs[0].layout.mesh();
  Axes partial = assignment.partial_axes;
  Reduce op = assignment.partial_op;
  for (int number = 0; number < count_of(rule.factors); ++number) {
    const Role& role = rule.factors[number].role;
    if (role.kind != Role::reduce) continue;
    for (const int axis : assignment.shardings[number].axes) {
      const Reduce own = role.op == Reduce::avg ? Reduce::sum : role.op;
      if (!partial.empty() && own != op) return std::nullopt;
      op = own;
      partial.push_back(axis);
    }
  }
  shard_followers(rule, inputs, assignment.shardings);
  const auto layout_of = [&](const BoundRule::Tensor& tensor, const Axes& partial_axes) {
    std::vector<Sharding> dimensions;
    for (const auto& [factor, stride] : tensor) {
      dimensions.push_back(factor < 0 ? Sharding()
                                      : scaled(mesh, assignment.shardings[factor],
                                               rule.factors[factor].length, stride));
    }
    return Layout(mesh, std::move(dimensions), partial_axes, op);
  };

  OperatorPlan plan;
  for (int input = 0; input < count_of(inputs); ++input) {
    Axes own = has(assignment.partial_inputs, input) ? assignment.partial_axes : Axes();
    if (has(rule.biases, input)) own = partial;
    plan.inputs.push_back(plan_redistribution(inputs[input], layout_of(rule.inputs[input], own)));
  }
  for (int output = 0; output < count_of(rule.outputs); ++output) {
    plan.outputs.push_back({rule.shape(rule.outputs[output]),
                            layout_of(rule.outputs[output], partial),
                            has(rule.indices, output) ? DataType::int64 : result_type(inputs)});
  }
  for (const OperatorPlan::Merge& merge : rule.merges) {
    plan.merges.push_back(with_layout(merge, plan.inputs[0].to));
  }
  add_ranges(rule, plan);
  add_reductions(rule, assignment, plan);
  add_costs(plan);
  return plan;
}

}  // namespace layouts

using namespace layouts;

OperatorPlan::Range OperatorPlan::local_range(std::size_t output, int rank) const {
  if (output >= ranges.size()) refuse("output {} of {} is not a slice of its input.", output, op);
  const Range& range = ranges[output];
  const TensorSpec& input = inputs[0].to;
  const Mesh& mesh = input.layout.mesh();
  const Pieces pieces = Pieces::of(input, range.dimension);
  const int shard =
      shard_at(mesh, input.layout.dimensions()[range.dimension].axes, mesh.coordinate(rank));
  const std::int64_t skipped = std::max<std::int64_t>(pieces.piece(shard).start - range.start, 0);
  const std::int64_t first = range.start + divide_up(skipped, range.step) * range.step;
  const std::int64_t stop = pieces.held_below(shard, range.stop);
  return {range.dimension, std::min(pieces.held_below(shard, first), stop), stop, range.step};
}

std::int64_t OperatorPlan::summary_bytes(std::size_t merge, int rank) const {
  if (merge >= merges.size()) refuse("{} has no merge number {}.", op, merge);
  Extents rows = inputs[0].to.local_shape(rank);
  for (const int dimension : merges[merge].dimensions) rows[dimension] = 1;
  const bool one_row = merges[merge].summary == Summary::weighted_mean;
  return (one_row ? 1 : element_count(rows)) * merges[merge].bytes_per_row;
}

std::int64_t OperatorPlan::bytes_received_by(int rank) const {
  std::int64_t bytes = merge_bytes_received(*this, rank);
  for (const Redistribution& input : inputs) bytes += input.bytes_received(rank);
  return bytes;
}

std::string_view to_string(Summary summary) {
  constexpr std::array names = {"best",          "moments", "squares",      "exponentials",
                                "cross_entropy", "prefix",  "weighted_mean"};
  return names.at(static_cast<std::size_t>(summary));
}

std::string to_string(const OperatorPlan& plan) {
  const Mesh& mesh = plan.inputs.at(0).from.layout.mesh();
  std::string text = fmt::format("{} on the mesh {}\n", plan.op, to_string(mesh));
  const auto line = [&](const std::string& label, const std::string& rest) {
    text += fmt::format("  {:<10}{}\n", label + " ", rest);
  };
  constexpr std::size_t longest_rule = 160;  // That of a split grows with its outputs.
  line("rule",
       plan.rule.substr(0, longest_rule) + (plan.rule.size() > longest_rule ? " (and more)" : ""));
  for (int input = 0; input < count_of(plan.inputs); ++input) {
    line(fmt::format("input {}", input), to_string(plan.inputs[input].from));
    for (const Redistribution::Step& step : plan.inputs[input].steps) {
      std::string how = "locally";
      if (step.collective) {
        how = fmt::format("by {} over {}", to_string(*step.collective), axes_text(mesh, step.axes));
      }
      line("", fmt::format("to [{}] {}", to_string(step.to.layout), how));
    }
  }
  for (const OperatorPlan::Merge& merge : plan.merges) {
    if (merge.axes.empty()) continue;
    line("merge", fmt::format("{}, by all_gather over {}, {} bytes a row", to_string(merge.summary),
                              axes_text(mesh, merge.axes), merge.bytes_per_row));
  }
  for (int output = 0; output < count_of(plan.outputs); ++output) {
    line(fmt::format("output {}", output), to_string(plan.outputs[output]));
  }
  return text + (plan.collectives.empty()
                     ? "No communication.\n"
                     : fmt::format("A rank receives at most {} bytes.\n", plan.bytes_received));
}

}  // namespace shoal
