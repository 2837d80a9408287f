#include "layout/text.hpp"

#include <charconv>

namespace shoal::layouts {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

std::size_t name_length(std::string_view text) {
  const auto is_letter = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
  };
  std::size_t length = 0;
  while (length < text.size() &&
         (is_letter(text[length]) || (length > 0 && is_digit(text[length])))) {
    ++length;
  }
  return length;
}

}  // namespace

std::string shape_text(const Extents& shape) { return shape.empty() ? "scalar" : join(shape, "x"); }

std::string axes_text(const Mesh& mesh, const std::vector<int>& axes) {
  std::string text;
  for (const int axis : axes) text += (text.empty() ? "" : "+") + mesh.names()[axis];
  return text;
}

bool is_name(std::string_view text) { return !text.empty() && name_length(text) == text.size(); }

bool Scanner::at_end() {
  rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  return rest_.empty();
}

bool Scanner::at(std::string_view symbol) { return !at_end() && rest_.starts_with(symbol); }
bool Scanner::at_name() { return !at_end() && name_length(rest_) > 0; }
bool Scanner::at_integer() { return !at_end() && is_digit(rest_.front()); }

bool Scanner::accept(std::string_view symbol) {
  if (!at(symbol)) return false;
  rest_.remove_prefix(symbol.size());
  return true;
}

bool Scanner::accept_word(std::string_view word) {
  return at(word) && name_length(rest_) == word.size() && accept(word);
}

std::optional<Reduce> Scanner::accept_partial_op() {
  for (const Reduce op : partial_ops) {
    if (accept_word(to_string(op))) return op;
  }
  return std::nullopt;
}
void Scanner::expect(std::string_view symbol) {
  if (!accept(symbol)) expected(fmt::format("\"{}\"", symbol));
}

void Scanner::expect_end() {
  if (!at_end()) expected("the end");
}

std::string Scanner::name() {
  if (!at_name()) expected("a name");
  std::string name(rest_.substr(0, name_length(rest_)));
  rest_.remove_prefix(name.size());
  return name;
}

std::int64_t Scanner::integer() {
  if (!at_integer()) expected("a whole number");
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
  if (error != std::errc{}) expected("a smaller number");
  rest_.remove_prefix(end - rest_.data());
  return value;
}

Extents Scanner::integers() {
  expect("(");
  Extents values;
  while (!accept(")")) {
    values.push_back(integer());
    accept(",");
  }
  return values;
}

void Scanner::expected(std::string_view what) {
  refuse("cannot read the {} \"{}\": expected {} at {}.", kind_, text_, what,
         at_end() ? "its end" : fmt::format("\"{}\"", rest_));
}

}  // namespace shoal::layouts
