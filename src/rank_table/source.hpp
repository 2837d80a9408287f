// The text of a rank table, and errors that point into it.
#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <string>
#include <string_view>

namespace shoal::detail::rank_table {

// Throws for a fault that belongs to no line.
[[noreturn]] void refuse_file(std::string_view name, std::string_view reason);

class Source {
 public:
  // Decodes UTF-8, UTF-16 or UTF-32, and refuses binary data.
  Source(std::string_view name, std::string bytes);

  std::string_view name() const { return name_; }
  std::string_view text() const { return text_; }

  // Takes time in proportion to the offset, so it is for errors only.
  std::size_t line(std::size_t offset) const;
  // The part of a line that surrounds `offset`, fit to print.
  std::string excerpt(std::size_t offset) const;

  template <class... Args>
  [[noreturn]] void refuse(std::size_t offset, fmt::format_string<const Args&...> format,
                           const Args&... args) const {
    throw_at(offset, format, fmt::make_format_args(args...));
  }

 private:
  [[noreturn]] void throw_at(std::size_t offset, fmt::string_view format,
                             fmt::format_args args) const;

  std::string name_;
  std::string text_;
};

// The length of the space that `text` starts with, or 0. Spaces include the invisible characters
// that come along when text is copied from a web page.
std::size_t space_at(std::string_view text);
std::string_view trim(std::string_view text);
// Trimmed and in lower case, for comparing.
std::string fold(std::string_view text);
// Cut to a length that suits a message, with control characters and invalid bytes escaped.
std::string printable(std::string_view text);

}  // namespace shoal::detail::rank_table
