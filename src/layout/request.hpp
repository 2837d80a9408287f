// A call as a rule sees it: shapes and arguments, read as torch reads them.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "shoal/infer.hpp"

namespace shoal::layouts {

struct Request {
  int inputs() const { return static_cast<int>(shapes.size()); }
  int rank(int input = 0) const { return static_cast<int>(shapes[input].size()); }
  void expect_inputs(int least, int most) const;

  // Null if it is absent or None.
  const OperatorArgument* find(std::string_view name) const;
  // The first of the names that is given, or else the first.
  std::string_view spelling(std::initializer_list<std::string_view> names) const;
  // Without a fallback, a missing argument is refused.
  std::int64_t integer(std::string_view name, std::optional<std::int64_t> fallback = {}) const;
  // A lone integer is a list of one.
  Extents integers(std::string_view name) const;
  bool flag(std::string_view name) const;
  std::string word(std::string_view name, std::string_view fallback) const;
  // One of the first input's dimensions.
  int dimension(std::string_view name, std::optional<std::int64_t> fallback = {}) const;
  // Several of them, none repeated. All, if none is given.
  std::vector<int> dimensions(std::string_view name) const;

  std::span<const Extents> shapes;
  const OperatorArguments& arguments;
};

// Negative dimensions count from the end. As in torch, a scalar takes 0 and -1.
int wrap_dimension(std::int64_t dimension, int rank);

}  // namespace shoal::layouts
