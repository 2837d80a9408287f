// Parses the names and lists that users type, and formats lists of ranks for messages.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shoal::detail {

// The index of `name` in `valid`. Otherwise throws an error that lists the valid names of a `what`.
std::size_t find_name(std::string_view what, std::string_view name,
                      std::span<const std::string_view> valid);

// The same for a table whose rows have a `name`.
template <class Row, std::size_t size>
const Row& find_row(std::string_view what, std::string_view name, const Row (&table)[size]) {
  std::array<std::string_view, size> names;
  std::ranges::transform(table, names.begin(), &Row::name);
  return table[find_name(what, name, names)];
}

// The items between commas, without the spaces around them. Empty ones are left out.
std::vector<std::string> split_list(std::string_view text);

// Formats ascending ranks as "0-3, 7".
std::string ranges_of(std::span<const int> ranks);
// The same with its noun: "rank 7" or "ranks 0-3, 7".
std::string rank_phrase(std::span<const int> ranks);

}  // namespace shoal::detail
