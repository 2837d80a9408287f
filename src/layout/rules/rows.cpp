// The rules of operators that work along rows: reductions, norms, selections and scans.
#include <cmath>

#include "layout/rules/rules.hpp"

namespace shoal::layouts {
namespace {

// The parts of a rule that works along some dimensions of the first input: that input, its form
// after reducing over them, and notes that give each of them `role`.
struct RowRuleParts {
  RowRuleParts(const OperatorCall& call, const std::vector<int>& dimensions,
               std::string_view role) {
    const DimensionNames names(call.ndim());
    DimensionNames left = names;
    for (const int dimension : call.ndim() > 0 ? dimensions : std::vector<int>()) {
      left.each[dimension] = call.flag("keepdim") ? "1" : "";
      notes += fmt::format("; {}: {}", names.each[dimension], role);
    }
    input = names.text();
    reduced = left.text();
  }

  std::string input;
  std::string reduced;
  std::string notes;
};

// A cast comes before the arithmetic, and is not linear.
std::string_view unless_cast(const OperatorCall& call, std::string_view note) {
  return call.find("dtype") != nullptr ? "" : note;
}

void expect_elements(const OperatorCall& call, const std::vector<int>& dimensions) {
  for (const int dimension : dimensions) {
    if (call.shapes[0][dimension] == 0) refuse("dimension {} has no element to choose.", dimension);
  }
}

std::string reduction_rule(const OperatorCall& call, std::string_view op) {
  const std::vector<int> dimensions = call.dimensions("dim");
  if (op == "min" || op == "max") expect_elements(call, dimensions);
  const RowRuleParts along(call, dimensions, op);
  const std::string linear =
      op == "sum" || op == "mean" ? "; linear: 0" : fmt::format("; linear: 0 under {}", op);
  return fmt::format("{} -> {}{}{}", along.input, along.reduced, along.notes,
                     unless_cast(call, linear));
}

// A reduction that is not linear in its input.
std::string statistic_rule(const OperatorCall& call, std::string_view role) {
  const RowRuleParts along(call, call.dimensions("dim"), role);
  return fmt::format("{} -> {}{}", along.input, along.reduced, along.notes);
}

std::string two_moments_rule(const OperatorCall& call, std::string_view) {
  const RowRuleParts along(call, call.dimensions("dim"), "merge(moments)");
  return fmt::format("{0} -> {1}, {1}{2}", along.input, along.reduced, along.notes);
}

std::string vector_norm_rule(const OperatorCall& call, std::string_view argument) {
  const double order = call.real(argument, 2);
  if (std::isinf(order)) return statistic_rule(call, order > 0 ? "max" : "min");
  if (order == 0 || order == 1) return statistic_rule(call, "sum");
  return statistic_rule(call, order > 0 ? "merge(squares)" : "whole");
}

std::string best_rule(const OperatorCall& call, bool with_values) {
  if (call.find("dim") != nullptr) call.dimension("dim");  // Throws if it is a list.
  const std::vector<int> dimensions = call.dimensions("dim");
  expect_elements(call, dimensions);
  const RowRuleParts along(call, dimensions, "merge(best)");
  return fmt::format("{} -> {}{}{}; indices: {}", along.input, along.reduced,
                     with_values ? ", " + along.reduced : "", along.notes, with_values ? 1 : 0);
}

std::string argmax_rule(const OperatorCall& call, std::string_view) {
  return best_rule(call, false);
}

std::string max_rule(const OperatorCall& call, std::string_view op) {
  call.expect_inputs(1, 2);
  if (call.inputs() == 2) return pointwise_rule(call, "");
  return call.find("dim") != nullptr ? best_rule(call, true) : reduction_rule(call, op);
}

std::string logsumexp_rule(const OperatorCall& call, std::string_view) {
  call.integers("dim");  // Throws if it is missing.
  const RowRuleParts along(call, call.dimensions("dim"), "merge(exponentials)");
  return fmt::format("{} -> {}{}", along.input, along.reduced, along.notes);
}

std::string softmax_rule(const OperatorCall& call, std::string_view) {
  const RowRuleParts along(call, {call.dimension("dim", -1)}, "merge(exponentials)");
  return fmt::format("{0} -> {0}{1}", along.input, along.notes);
}

std::string cumsum_rule(const OperatorCall& call, std::string_view) {
  const RowRuleParts along(call, {call.dimension("dim")}, "merge(prefix)");
  return fmt::format("{0} -> {0}{1}{2}", along.input, along.notes,
                     unless_cast(call, "; linear: 0"));
}

std::string sort_rule(const OperatorCall& call, std::string_view form) {
  const RowRuleParts along(call, {call.dimension("dim", -1)}, "whole");
  return fmt::format(fmt::runtime(form), along.input, along.notes);
}

std::string topk_rule(const OperatorCall& call, std::string_view) {
  const int dimension = call.dimension("dim", -1);
  const std::int64_t k = call.integer("k");
  const std::int64_t length = call.ndim() > 0 ? call.shapes[0][dimension] : 1;
  if (k < 0 || k > length) {
    refuse("k = {} is out of range for dimension {}, of length {}.", k, dimension, length);
  }
  const RowRuleParts along(call, {dimension}, "merge(best k)");
  return fmt::format("{0} -> {1}, {1}{2}; indices: 1", along.input,
                     DimensionNames(call.ndim()).with(dimension, "k").text(), along.notes);
}

std::string norm_rule(const OperatorCall& call, std::string_view summary) {
  call.expect_inputs(1, summary == "moments" ? 3 : 2);
  const Extents& shape = call.shapes[0];
  const Extents normalised = call.integers("normalized_shape");
  if (normalised.empty()) refuse("normalized_shape must have at least one dimension.");
  if (normalised.size() > shape.size()) {
    refuse("normalized_shape ({}) has more dimensions than the input ({}).", shape_text(normalised),
           shape_text(shape));
  }
  if (!std::equal(normalised.rbegin(), normalised.rend(), shape.rbegin())) {
    refuse("normalized_shape ({}) is not the end of the input's shape ({}).",
           shape_text(normalised), shape_text(shape));
  }
  const DimensionNames row(count_of(normalised));
  std::string text = "... " + row.text();
  for (int input = 1; input < call.inputs(); ++input) text += ", " + row.text();
  text += " -> ... " + row.text();
  for (const std::string& name : row.each) text += fmt::format("; {}: merge({})", name, summary);
  return text;
}

std::string reduction_of_loss(const OperatorCall& call) {
  std::string reduction = call.word("reduction", "mean");
  if (reduction != "none" && reduction != "mean" && reduction != "sum") {
    refuse("the reduction is none, mean or sum, not \"{}\".", reduction);
  }
  return reduction;
}

std::string pointwise_loss_rule(const OperatorCall& call, std::string_view) {
  call.expect_inputs(2, 4);
  const std::string reduction = reduction_of_loss(call);
  if (reduction == "none") return pointwise_rule(call, "");
  const std::vector<std::string_view> inputs(call.inputs(), "...");
  return fmt::format("{} -> ; ...: {}", join(inputs, ", "), reduction);
}

// The classes' weights stay whole, since every shard needs the target's.
std::string class_loss_rule(const OperatorCall& call, std::string_view role_of_classes) {
  call.expect_inputs(2, 3);
  if (call.ndim() == 0) refuse("the input must have a dimension of classes.");
  const std::string reduction = reduction_of_loss(call);
  const int classes = call.ndim() > 1 ? 1 : 0;
  const DimensionNames logits = DimensionNames(call.ndim()).with(classes, "c");
  const DimensionNames batch = logits.with(classes, "");
  const bool probabilities = call.ndim(1) == call.ndim();
  std::string text =
      fmt::format("{}, {}{} -> {}; c: {}", logits.text(), (probabilities ? logits : batch).text(),
                  call.inputs() == 3 ? ", w" : "", reduction == "none" ? batch.text() : "",
                  probabilities ? "whole" : role_of_classes);
  if (call.inputs() == 3) text += fmt::format("; w = {}", call.shapes[0][classes]);
  // With indices, what a mean divides by depends on the targets that are ignored.
  const std::string role =
      reduction == "mean" && !probabilities ? "merge(weighted_mean)" : reduction;
  for (const std::string& name : batch.each) {
    if (!name.empty() && reduction != "none") text += fmt::format("; {}: {}", name, role);
  }
  return text;
}

constexpr BuiltInRule row_table[] = {
    {"sum", "sum", reduction_rule},
    {"mean", "mean", reduction_rule},
    {"prod", "prod", reduction_rule},
    {"amax", "max", reduction_rule},
    {"amin", "min", reduction_rule},
    {"max", "max", max_rule},
    {"min", "min", max_rule},
    {"any", "max", statistic_rule},
    {"all", "min", statistic_rule},
    {"count_nonzero", "sum", statistic_rule},
    {"var std", "merge(moments)", statistic_rule},
    {"var_mean std_mean", "", two_moments_rule},
    {"vector_norm linalg_vector_norm", "ord", vector_norm_rule},
    {"norm", "p", vector_norm_rule},
    {"argmax argmin", "", argmax_rule},
    {"topk", "", topk_rule},
    {"logsumexp", "", logsumexp_rule},
    {"softmax log_softmax", "", softmax_rule},
    {"cumsum", "", cumsum_rule},
    {"sort", "{0} -> {0}, {0}{1}; indices: 1", sort_rule},
    {"argsort", "{0} -> {0}{1}; indices: 0", sort_rule},
    {"layer_norm", "moments", norm_rule},
    {"rms_norm", "squares", norm_rule},
    {"cross_entropy", "merge(cross_entropy)", class_loss_rule},
    {"nll_loss", "sum, masked by offset", class_loss_rule},
    {"binary_cross_entropy binary_cross_entropy_with_logits gaussian_nll_loss hinge_embedding_loss "
     "huber_loss kl_div l1_loss margin_ranking_loss mse_loss poisson_nll_loss smooth_l1_loss "
     "soft_margin_loss",
     "", pointwise_loss_rule},
};

}  // namespace

std::span<const BuiltInRule> row_rules() { return row_table; }

}  // namespace shoal::layouts
