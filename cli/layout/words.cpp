#include "layout/words.hpp"

#include <charconv>
#include <optional>

#include "errors.hpp"

namespace shoal::cli {
namespace {

template <class Number>
std::optional<Number> whole_text_as(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return number;
}

// "2,3", "2x3", "(2,)" or "[]".
std::optional<Extents> read_integers(std::string text) {
  std::erase(text, ' ');
  const bool enclosed = (text.starts_with('(') && text.ends_with(')')) ||
                        (text.starts_with('[') && text.ends_with(']'));
  std::string_view rest = text;
  if (enclosed) rest = rest.substr(1, rest.size() - 2);
  Extents numbers;
  while (!rest.empty()) {
    const std::string_view first = rest.substr(0, rest.find_first_of(",x"));
    const std::optional<std::int64_t> number = whole_text_as<std::int64_t>(first);
    if (!number) return std::nullopt;
    numbers.push_back(*number);
    rest.remove_prefix(std::min(first.size() + 1, rest.size()));
  }
  return numbers;
}

OperatorArgument read_value(const std::string& text) {
  if (text == "None" || text.empty()) return {};
  if (text == "true" || text == "True") return true;
  if (text == "false" || text == "False") return false;
  if (const auto integer = whole_text_as<std::int64_t>(text)) return *integer;
  if (const auto real = whole_text_as<double>(text)) return *real;
  if (const auto integers = read_integers(text)) return *integers;
  return text;
}

TensorSpec read_tensor(const std::string& word, const Mesh& mesh, DataType type) {
  const std::size_t colon = word.find(':');
  const std::string lengths = word.substr(0, colon);
  const std::optional<Extents> shape = lengths == "scalar" ? Extents() : read_integers(lengths);
  if (!shape) refuse("\"{}\" is neither a tensor, as 8x16:dp,- nor an argument, as dim=1.", word);
  if (colon == std::string::npos) {
    refuse("the layout of the tensor {} is missing. Write SHAPE:LAYOUT, as 8x16:dp,-.", word);
  }
  std::string layout = word.substr(colon + 1);
  if (const std::size_t second = layout.find(':'); second != std::string::npos) {
    type = parse_data_type(layout.substr(second + 1));
    layout.erase(second);
  }
  return {*shape, mesh.layout(layout), type};
}

}  // namespace

Operands read_operands(const std::vector<std::string>& words, const Mesh& mesh, DataType type) {
  Operands operands;
  for (const std::string& word : words) {
    const std::size_t equals = word.find('=');
    if (equals == std::string::npos) {
      operands.tensors.push_back(read_tensor(word, mesh, type));
      continue;
    }
    std::string name = word.substr(0, equals);
    for (const auto& argument : operands.arguments) {
      if (argument.first == name) refuse("the argument {} is given twice.", name);
    }
    operands.arguments.emplace_back(std::move(name), read_value(word.substr(equals + 1)));
  }
  return operands;
}

}  // namespace shoal::cli
