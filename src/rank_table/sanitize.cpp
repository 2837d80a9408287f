#include "rank_table/sanitize.hpp"

#include <algorithm>

namespace shoal::detail::rank_table {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// The length of the comment or space at `offset`, or 0.
std::size_t comment_or_space_at(const SourceText& source, std::size_t offset) {
  const std::string_view rest = source.text().substr(offset);
  if (rest.starts_with("//") || rest.starts_with('#') || rest.starts_with("```")) {
    return std::ranges::find_if(rest, [](char c) { return c == '\n' || c == '\r'; }) - rest.begin();
  }
  if (rest.starts_with("/*")) {
    const std::size_t end = rest.find("*/", 2);
    if (end == std::string_view::npos) source.refuse(offset, "this /* comment is never closed.");
    return end + 2;
  }
  return space_at(rest);
}

// Replaces the tabs in the string that opens at `offset`, and returns the offset after its end.
std::size_t sanitize_string(std::string& json, std::size_t offset) {
  for (++offset; offset < json.size() && json[offset] != '"'; ++offset) {
    if (json[offset] == '\t') json[offset] = ' ';
    if (json[offset] == '\\') ++offset;
  }
  return offset + 1;
}

}  // namespace

std::string sanitize_json(const SourceText& source) {
  std::string json(source.text());
  char previous = '[';          // The last character that was kept.
  char* after_value = nullptr;  // That character, if it is a comma that follows a value.
  for (std::size_t offset = 0; offset < json.size();) {
    char& c = json[offset];
    if (const std::size_t length = comment_or_space_at(source, offset)) {
      std::fill_n(&c, length, ' ');
      offset += length;
      continue;
    }
    const bool starts_value =
        previous == '[' || previous == '{' || previous == ',' || previous == ':';
    if (starts_value && c == '0' && is_digit(json[offset + 1])) {
      json[offset++] = ' ';
      continue;
    }
    if (after_value != nullptr && (c == ']' || c == '}')) *after_value = ' ';
    after_value = c == ',' && !starts_value ? &c : nullptr;
    previous = c;
    offset = c == '"' ? sanitize_string(json, offset) : offset + 1;
  }
  if (after_value != nullptr) *after_value = ' ';
  return json;
}

}  // namespace shoal::detail::rank_table
