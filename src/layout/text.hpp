// Refusals, and the reading and writing of short texts.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/layout.hpp"

namespace shoal::layouts {

template <class... Args>
[[noreturn, gnu::cold]] void refuse(fmt::format_string<const Args&...> format,
                                    const Args&... args) {
  throw LayoutError(fmt::vformat(format, fmt::make_format_args(args...)));
}

template <class Range, class Value>
bool has(const Range& range, const Value& value) {
  return std::find(range.begin(), range.end(), value) != range.end();
}

template <class Range>
int count_of(const Range& range) {
  return static_cast<int>(range.size());
}

template <class Range>
std::string join(const Range& items, std::string_view between) {
  std::string text;
  std::string_view before;
  for (const auto& item : items) {
    text += fmt::format("{}{}", before, item);
    before = between;
  }
  return text;
}

// As "8x16", or "scalar".
std::string shape_text(const Extents& shape);
// As "dp+tp".
std::string axes_text(const Mesh& mesh, const std::vector<int>& axes);
bool is_name(std::string_view text);

// Reads a text from left to right, skipping white space. Its refusals show where it has got to.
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
  void expect(std::string_view symbol);
  void expect_end();
  std::string name();
  std::int64_t integer();
  // In parentheses, parted by spaces or commas.
  Extents integers();
  [[noreturn]] void expected(std::string_view what);

 private:
  std::string_view kind_;
  std::string_view text_;
  std::string_view rest_;
};

}  // namespace shoal::layouts
