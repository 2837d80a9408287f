#include "base/names.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/fail.hpp"
#include "shoal/types.hpp"

namespace shoal {
namespace {

constexpr std::array<std::string_view, data_type_count> type_names = {
    "int8",   "int16",   "int32",    "int64",   "uint8",   "uint16", "uint32",
    "uint64", "float16", "bfloat16", "float32", "float64", "bool"};
constexpr std::array<std::string_view, reduce_count> reduce_names = {
    "sum", "prod", "min", "max", "avg", "bit_and", "bit_or", "bit_xor"};
constexpr std::array<std::string_view, collective_count> collective_names = {
    "all_reduce",       "reduce",       "broadcast",  "all_gather", "reduce_scatter",
    "gather",           "scatter",      "all_to_all", "barrier",    "all_gather_v",
    "reduce_scatter_v", "all_to_all_v", "send",       "recv"};

template <class Enum>
std::string_view name_of(Enum value, std::span<const std::string_view> names) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names[index] : "unknown";
}

}  // namespace

std::size_t detail::find_name(std::string_view what, std::string_view name,
                              std::span<const std::string_view> valid) {
  const auto found = std::find(valid.begin(), valid.end(), name);
  if (found == valid.end()) {
    fail(ErrorCode::invalid_argument, "\"{}\" is not a valid {}. Choose from: {}.", name, what,
         fmt::format("{}", fmt::join(valid, ", ")));
  }
  return static_cast<std::size_t>(found - valid.begin());
}

std::string_view to_string(DataType type) { return name_of(type, type_names); }
std::string_view to_string(Reduce op) { return name_of(op, reduce_names); }
std::string_view to_string(Collective collective) { return name_of(collective, collective_names); }

DataType parse_data_type(std::string_view name) {
  return static_cast<DataType>(detail::find_name("data type", name, type_names));
}
Reduce parse_reduce(std::string_view name) {
  return static_cast<Reduce>(detail::find_name("operator", name, reduce_names));
}
Collective parse_collective(std::string_view name) {
  return static_cast<Collective>(detail::find_name("collective", name, collective_names));
}

std::vector<std::string> detail::split_list(std::string_view text) {
  std::vector<std::string> items;
  for (std::size_t start = 0; (start = text.find_first_not_of(", ", start)) != text.npos;) {
    const std::string_view item = text.substr(start, text.find(',', start) - start);
    items.emplace_back(item.substr(0, item.find_last_not_of(' ') + 1));
    start += item.size();
  }
  return items;
}

std::string detail::ranges_of(std::span<const int> ranks) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{}{}", first == 0 ? "" : ", ", ranks[first]);
    if (last > first) text += fmt::format("{}{}", last == first + 1 ? ", " : "-", ranks[last]);
  }
  return text;
}

}  // namespace shoal
