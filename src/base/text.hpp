// Reads names and lists that users type, and writes lists of ranks for them.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shoal::detail {

// The position of `name` in `valid`, or an error that lists what is valid for `what`.
std::size_t find_name(std::string_view what, std::string_view name,
                      std::span<const std::string_view> valid);

// The items between commas, without the spaces around them. Empty ones are left out.
std::vector<std::string> split_list(std::string_view text);

// Ascending ranks, as "0-3, 7".
std::string ranges_of(std::span<const int> ranks);

}  // namespace shoal::detail
