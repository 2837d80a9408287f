// The decoded text of a rank table, errors that point to a line of it, and helpers for its strings.
#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <string>
#include <string_view>

namespace shoal::detail::rank_table {

// Throws an error about the whole file.
[[noreturn]] void refuse_file(std::string_view name, std::string_view reason);

class SourceText {
 public:
  // Decodes UTF-8, UTF-16 or UTF-32, and refuses binary data.
  SourceText(std::string_view name, std::string bytes);

  std::string_view name() const { return name_; }
  std::string_view text() const { return text_; }

  // The line number of an offset. It scans the text, so it is for errors only.
  std::size_t line(std::size_t offset) const;
  // The part of a line around `offset`, made printable.
  std::string excerpt(std::size_t offset) const;

  // Throws an error that names the line of `offset`.
  template <class... Args>
  [[noreturn]] void refuse(std::size_t offset, fmt::format_string<const Args&...> format,
                           const Args&... args) const {
    refuse_file(fmt::format("{}, line {}", name_, line(offset)), fmt::format(format, args...));
  }

 private:
  std::string name_;
  std::string text_;
};

// The length of the space that `text` starts with, or 0. Spaces include the invisible characters
// that come along when text is copied from a web page.
std::size_t space_at(std::string_view text);
std::string_view trim(std::string_view text);
// Trims the text and puts it in lower case, for comparisons.
std::string fold_case(std::string_view text);
// Truncates the text for a message, and escapes control characters and invalid bytes.
std::string printable(std::string_view text);

}  // namespace shoal::detail::rank_table
