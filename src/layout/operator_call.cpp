#include "layout/operator_call.hpp"

#include <numeric>

#include "layout/text.hpp"

namespace shoal::layouts {
namespace {

template <class T>
const T& value_of(const OperatorArgument* argument, std::string_view name, std::string_view kind) {
  if (argument == nullptr) refuse("the argument {} is missing.", name);
  const T* value = std::get_if<T>(argument);
  if (value == nullptr) refuse("the argument {} must be {}.", name, kind);
  return *value;
}

}  // namespace

int wrap_dimension(std::int64_t dimension, int ndim) {
  const int count = std::max(ndim, 1);
  if (dimension < -count || dimension >= count) {
    refuse("dimension {} is out of range. It must be from {} to {}.", dimension, -count, count - 1);
  }
  return static_cast<int>(dimension < 0 ? dimension + count : dimension);
}

void OperatorCall::expect_inputs(int least, int most) const {
  if (inputs() >= least && inputs() <= most) return;
  refuse("it takes {} tensor{}, but was given {}.",
         least == most ? std::to_string(least) : fmt::format("{} to {}", least, most),
         most == 1 ? "" : "s", inputs());
}

const OperatorArgument* OperatorCall::find(std::string_view name) const {
  // torch takes NumPy's names too.
  const std::string_view alias = name == "dim" ? "axis" : name == "keepdim" ? "keepdims" : name;
  for (const auto& [key, value] : arguments) {
    if ((key == name || key == alias) && !std::holds_alternative<std::monostate>(value))
      return &value;
  }
  return nullptr;
}

std::string_view OperatorCall::name_used(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) {
    if (find(name) != nullptr) return name;
  }
  return *names.begin();
}

std::int64_t OperatorCall::integer(std::string_view name,
                                   std::optional<std::int64_t> fallback) const {
  const OperatorArgument* argument = find(name);
  if (argument == nullptr && fallback) return *fallback;
  return value_of<std::int64_t>(argument, name, "an integer");
}

Extents OperatorCall::integers(std::string_view name) const {
  const OperatorArgument* argument = find(name);
  if (const auto* one = std::get_if<std::int64_t>(argument)) return {*one};
  return value_of<Extents>(argument, name, "an integer or a list of integers");
}

double OperatorCall::real(std::string_view name, double fallback) const {
  const OperatorArgument* argument = find(name);
  if (const auto* whole = std::get_if<std::int64_t>(argument)) return static_cast<double>(*whole);
  return argument == nullptr ? fallback : value_of<double>(argument, name, "a number");
}

bool OperatorCall::flag(std::string_view name) const {
  const OperatorArgument* argument = find(name);
  if (const auto* number = std::get_if<std::int64_t>(argument)) return *number != 0;
  return argument != nullptr && value_of<bool>(argument, name, "true or false");
}

std::string OperatorCall::word(std::string_view name, std::string_view fallback) const {
  const OperatorArgument* argument = find(name);
  return argument == nullptr ? std::string(fallback)
                             : value_of<std::string>(argument, name, "a string");
}

int OperatorCall::dimension(std::string_view name, std::optional<std::int64_t> fallback) const {
  return wrap_dimension(integer(name, fallback), ndim());
}

std::vector<int> OperatorCall::dimensions(std::string_view name) const {
  std::vector<int> chosen;
  for (const std::int64_t each : find(name) != nullptr ? integers(name) : Extents()) {
    const int dimension = wrap_dimension(each, ndim());
    if (has(chosen, dimension)) refuse("dimension {} is repeated in {}.", dimension, name);
    chosen.push_back(dimension);
  }
  if (chosen.empty() || ndim() == 0) {
    chosen.resize(ndim());
    std::iota(chosen.begin(), chosen.end(), 0);
  }
  return chosen;
}

}  // namespace shoal::layouts
