// The built-in rules. Each is a text, or a function that writes the text for a call.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "layout/request.hpp"
#include "layout/text.hpp"

namespace shoal::layouts {

struct BuiltIn {
  std::string_view names;  // Parted by spaces.
  std::string_view text;   // The rule, or what `write` is told.
  std::string (*write)(const Request&, std::string_view text) = nullptr;
};

std::span<const BuiltIn> arithmetic_rules();
std::span<const BuiltIn> row_rules();
std::span<const BuiltIn> shape_rules();

// One tensor of a rule, whose dimensions start out as d0, d1 and so on.
struct Names {
  explicit Names(int rank) {
    for (int dimension = 0; dimension < rank; ++dimension)
      each.push_back(fmt::format("d{}", dimension));
  }

  // With one dimension renamed, or removed for "". A scalar stays as it is.
  Names with(int dimension, std::string name) const {
    Names other = *this;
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

// As "0 1 2".
inline std::string all_inputs(const Request& request) {
  std::string text = "0";
  for (int input = 1; input < request.inputs(); ++input) text += fmt::format(" {}", input);
  return text;
}

// Every input is "...", and `notes` follow.
std::string pointwise_rule(const Request& request, std::string_view notes);

}  // namespace shoal::layouts
