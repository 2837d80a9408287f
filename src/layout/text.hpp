// What all of the layout code shares: its errors, helpers for lists, and a scanner for short texts.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/layout.hpp"

namespace shoal::layouts {

// Throws a `LayoutError`.
template <class... Args>
[[noreturn, gnu::cold]] void refuse(fmt::format_string<const Args&...> format,
                                    const Args&... args) {
  throw LayoutError(fmt::vformat(format, fmt::make_format_args(args...)));
}

template <class Range, class Value>
bool has(const Range& range, const Value& value) {
  return std::find(range.begin(), range.end(), value) != range.end();
}

// The items of `all` that are in `others`, and those that are not. Both keep the order of `all`.
inline std::vector<int> among(std::vector<int> all, const std::vector<int>& others) {
  std::erase_if(all, [&](int item) { return !has(others, item); });
  return all;
}
inline std::vector<int> without(std::vector<int> all, const std::vector<int>& others) {
  std::erase_if(all, [&](int item) { return has(others, item); });
  return all;
}
template <class Range>
int count_of(const Range& range) {
  return static_cast<int>(range.size());
}

template <class Range>
std::string join(const Range& items, std::string_view between) {
  return fmt::format("{}", fmt::join(items, between));
}

// As "8x16", or "scalar".
std::string shape_text(const Extents& shape);
// As "dp+tp".
std::string axes_text(const Mesh& mesh, const std::vector<int>& axes);
bool is_name(std::string_view text);

// The operators by which values can be partial.
inline constexpr std::array partial_ops = {Reduce::sum, Reduce::prod, Reduce::min, Reduce::max};

// Reads a text from left to right, skipping white space. Its errors quote the unread rest.
class Scanner {
 public:
  Scanner(std::string_view kind, std::string_view text) : kind_(kind), text_(text), rest_(text) {}

  bool at_end();
  bool at(std::string_view symbol);
  bool at_name();
  bool at_integer();
  bool accept(std::string_view symbol);
  // Unlike `accept`, does not take the start of a longer name.
  bool accept_word(std::string_view word);
  std::optional<Reduce> accept_partial_op();
  void expect(std::string_view symbol);
  void expect_end();
  std::string name();
  std::int64_t integer();
  // Reads a list in parentheses, separated by spaces or commas.
  Extents integers();
  [[noreturn]] void expected(std::string_view what);

 private:
  std::string_view kind_;
  std::string_view text_;
  std::string_view rest_;
};

}  // namespace shoal::layouts
