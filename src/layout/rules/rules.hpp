// The built-in rules. Each is a text, or a function that writes the text for a call.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "layout/operator_call.hpp"
#include "layout/text.hpp"

namespace shoal::layouts {

struct BuiltInRule {
  std::string_view names;  // Of the operators, separated by spaces.
  std::string_view text;   // The rule itself, or if there is a `write`, its parameter.
  std::string (*write)(const OperatorCall&, std::string_view text) = nullptr;
};

std::span<const BuiltInRule> arithmetic_rules();
std::span<const BuiltInRule> indexing_rules();
std::span<const BuiltInRule> row_rules();
std::span<const BuiltInRule> shape_rules();
std::span<const BuiltInRule> window_rules();

// One tensor of a rule, whose dimensions start out as d0, d1 and so on.
struct DimensionNames {
  explicit DimensionNames(int ndim) {
    for (int dimension = 0; dimension < ndim; ++dimension)
      each.push_back(fmt::format("d{}", dimension));
  }

  // A copy with one dimension renamed, or removed if `name` is empty. A scalar stays as it is.
  DimensionNames with(int dimension, std::string name) const {
    DimensionNames other = *this;
    if (!each.empty()) other.each[dimension] = std::move(name);
    return other;
  }
  std::string text() const {
    std::vector<std::string> kept = each;
    std::erase(kept, "");
    return join(kept, " ");
  }

  std::vector<std::string> each;
};

// A rule in which all inputs broadcast together, followed by `notes`.
std::string pointwise_rule(const OperatorCall& call, std::string_view notes);

}  // namespace shoal::layouts
