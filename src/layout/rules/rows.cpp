// Operators that work along rows: reductions, norms, selections and scans.
#include "layout/rules/rules.hpp"

namespace shoal::layouts {
namespace {

// The first input, what is left of it by a reduction along some dimensions, and a note on each.
struct Along {
  Along(const Request& request, const std::vector<int>& dimensions, std::string_view role) {
    const Names names(request.rank());
    Names left = names;
    for (const int dimension : request.rank() > 0 ? dimensions : std::vector<int>()) {
      left.each[dimension] = request.flag("keepdim") ? "1" : "";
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
std::string_view unless_cast(const Request& request, std::string_view note) {
  return request.find("dtype") != nullptr ? "" : note;
}

void expect_elements(const Request& request, const std::vector<int>& dimensions) {
  for (const int dimension : dimensions) {
    if (request.shapes[0][dimension] == 0)
      refuse("dimension {} has no element to choose.", dimension);
  }
}

std::string reduction_rule(const Request& request, std::string_view op) {
  const std::vector<int> dimensions = request.dimensions("dim");
  if (op == "min" || op == "max") expect_elements(request, dimensions);
  const Along along(request, dimensions, op);
  const std::string linear =
      op == "sum" || op == "mean" ? "; linear: 0" : fmt::format("; linear: 0 under {}", op);
  return fmt::format("{} -> {}{}{}", along.input, along.reduced, along.notes,
                     unless_cast(request, linear));
}

std::string best_rule(const Request& request, bool with_values) {
  if (request.find("dim") != nullptr) request.dimension("dim");
  const std::vector<int> dimensions = request.dimensions("dim");
  expect_elements(request, dimensions);
  const Along along(request, dimensions, "merge(best)");
  return fmt::format("{} -> {}{}{}; indices: {}", along.input, along.reduced,
                     with_values ? ", " + along.reduced : "", along.notes, with_values ? 1 : 0);
}

std::string argmax_rule(const Request& request, std::string_view) {
  return best_rule(request, false);
}

std::string max_rule(const Request& request, std::string_view op) {
  request.expect_inputs(1, 2);
  if (request.inputs() == 2) return pointwise_rule(request, "");
  return request.find("dim") != nullptr ? best_rule(request, true) : reduction_rule(request, op);
}

std::string logsumexp_rule(const Request& request, std::string_view) {
  request.integers("dim");
  const Along along(request, request.dimensions("dim"), "merge(exponentials)");
  return fmt::format("{} -> {}{}", along.input, along.reduced, along.notes);
}

std::string softmax_rule(const Request& request, std::string_view) {
  const Along along(request, {request.dimension("dim", -1)}, "merge(exponentials)");
  return fmt::format("{0} -> {0}{1}", along.input, along.notes);
}

std::string cumsum_rule(const Request& request, std::string_view) {
  const Along along(request, {request.dimension("dim")}, "merge(prefix)");
  return fmt::format("{0} -> {0}{1}{2}", along.input, along.notes,
                     unless_cast(request, "; linear: 0"));
}

std::string sort_rule(const Request& request, std::string_view form) {
  const Along along(request, {request.dimension("dim", -1)}, "whole");
  return fmt::format(fmt::runtime(form), along.input, along.notes);
}

std::string topk_rule(const Request& request, std::string_view) {
  const int dimension = request.dimension("dim", -1);
  const std::int64_t k = request.integer("k");
  const std::int64_t length = request.rank() > 0 ? request.shapes[0][dimension] : 1;
  if (k < 0 || k > length) {
    refuse("k = {} is out of range for dimension {}, of length {}.", k, dimension, length);
  }
  const Along along(request, {dimension}, "merge(best k)");
  return fmt::format("{0} -> {1}, {1}{2}; indices: 1", along.input,
                     Names(request.rank()).with(dimension, "k").text(), along.notes);
}

std::string norm_rule(const Request& request, std::string_view summary) {
  request.expect_inputs(1, summary == "moments" ? 3 : 2);
  const Extents& shape = request.shapes[0];
  const Extents normalised = request.integers("normalized_shape");
  if (normalised.empty()) refuse("normalized_shape must have at least one dimension.");
  if (normalised.size() > shape.size()) {
    refuse("normalized_shape ({}) has more dimensions than the input ({}).", shape_text(normalised),
           shape_text(shape));
  }
  if (!std::equal(normalised.rbegin(), normalised.rend(), shape.rbegin())) {
    refuse("normalized_shape ({}) is not the end of the input's shape ({}).",
           shape_text(normalised), shape_text(shape));
  }
  const Names row(count_of(normalised));
  std::string text = "... " + row.text();
  for (int input = 1; input < request.inputs(); ++input) text += ", " + row.text();
  text += " -> ... " + row.text();
  for (const std::string& name : row.each) text += fmt::format("; {}: merge({})", name, summary);
  return text;
}

// The classes' weights stay whole, since every shard needs the target's.
std::string cross_entropy_rule(const Request& request, std::string_view) {
  request.expect_inputs(2, 3);
  if (request.rank() == 0) refuse("the input must have a dimension of classes.");
  const std::string reduction = request.word("reduction", "mean");
  if (reduction != "none" && reduction != "mean" && reduction != "sum") {
    refuse("the reduction is none, mean or sum, not \"{}\".", reduction);
  }
  const int classes = request.rank() > 1 ? 1 : 0;
  const Names logits = Names(request.rank()).with(classes, "c");
  const Names batch = logits.with(classes, "");
  const bool probabilities = request.rank(1) == request.rank();
  std::string text =
      fmt::format("{}, {}{} -> {}; c: {}", logits.text(), (probabilities ? logits : batch).text(),
                  request.inputs() == 3 ? ", w" : "", reduction == "none" ? batch.text() : "",
                  probabilities ? "whole" : "merge(cross_entropy)");
  if (request.inputs() == 3) text += fmt::format("; w = {}", request.shapes[0][classes]);
  // With indices, what a mean divides by depends on the targets that are ignored.
  const std::string role =
      reduction == "mean" && !probabilities ? "merge(weighted_mean)" : reduction;
  for (const std::string& name : batch.each) {
    if (!name.empty() && reduction != "none") text += fmt::format("; {}: {}", name, role);
  }
  return text;
}

constexpr BuiltIn row_table[] = {
    {"sum", "sum", reduction_rule},
    {"mean", "mean", reduction_rule},
    {"prod", "prod", reduction_rule},
    {"amax", "max", reduction_rule},
    {"amin", "min", reduction_rule},
    {"max", "max", max_rule},
    {"min", "min", max_rule},
    {"argmax argmin", "", argmax_rule},
    {"topk", "", topk_rule},
    {"logsumexp", "", logsumexp_rule},
    {"softmax log_softmax", "", softmax_rule},
    {"cumsum", "", cumsum_rule},
    {"sort", "{0} -> {0}, {0}{1}; indices: 1", sort_rule},
    {"argsort", "{0} -> {0}{1}; indices: 0", sort_rule},
    {"layer_norm", "moments", norm_rule},
    {"rms_norm", "squares", norm_rule},
    {"cross_entropy", "", cross_entropy_rule},
};

}  // namespace

std::span<const BuiltIn> row_rules() { return row_table; }

}  // namespace shoal::layouts
