// An operator's call as a rule sees it: input shapes, and arguments read as torch reads them.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "shoal/infer.hpp"

namespace shoal::layouts {

struct OperatorCall {
  int inputs() const { return static_cast<int>(shapes.size()); }
  int ndim(int input = 0) const { return static_cast<int>(shapes[input].size()); }
  void expect_inputs(int least, int most) const;

  // Null if the argument is absent or None.
  const OperatorArgument* find(std::string_view name) const;
  // Of an argument's alternative names, the first that the call uses, or else the first.
  std::string_view name_used(std::initializer_list<std::string_view> names) const;
  // Without a fallback, a missing argument is refused.
  std::int64_t integer(std::string_view name, std::optional<std::int64_t> fallback = {}) const;
  // A lone integer is a list of one.
  Extents integers(std::string_view name) const;
  double real(std::string_view name, double fallback) const;
  bool flag(std::string_view name) const;
  std::string word(std::string_view name, std::string_view fallback) const;
  // An argument that names a dimension of the first input.
  int dimension(std::string_view name, std::optional<std::int64_t> fallback = {}) const;
  // An argument that names several, none repeated. If it names none, the result is all of them.
  std::vector<int> dimensions(std::string_view name) const;

  std::span<const Extents> shapes;
  const OperatorArguments& arguments;
};

// Negative dimensions count from the end. As in torch, a scalar takes 0 and -1.
int wrap_dimension(std::int64_t dimension, int ndim);

}  // namespace shoal::layouts
