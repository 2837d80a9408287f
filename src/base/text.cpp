#include "base/text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/fail.hpp"
#include "shoal/types.hpp"

namespace shoal {

std::size_t detail::find_name(std::string_view what, std::string_view name,
                              std::span<const std::string_view> valid) {
  const auto found = std::ranges::find(valid, name);
  if (found == valid.end()) {
    fail(ErrorCode::invalid_argument, "\"{}\" is not a valid {}. Choose from: {}.", name, what,
         fmt::format("{}", fmt::join(valid, ", ")));
  }
  return static_cast<std::size_t>(found - valid.begin());
}

DataType parse_data_type(std::string_view name) {
  return detail::find_row("data type", name, detail::data_type_table).value;
}
Reduce parse_reduce(std::string_view name) {
  return detail::find_row("operator", name, detail::reduce_table).value;
}
Collective parse_collective(std::string_view name) {
  return detail::find_row("collective", name, detail::collective_table).value;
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

std::string detail::rank_phrase(std::span<const int> ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + ranges_of(ranks);
}

}  // namespace shoal
