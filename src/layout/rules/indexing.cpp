// The rules of operators that pick, place or repeat elements along some dimensions.
#include "layout/rules/rules.hpp"

namespace shoal::layouts {
namespace {

void expect_equal_ndim(const OperatorCall& call, int input) {
  if (call.ndim(input) == call.ndim() && call.ndim() > 0) return;
  refuse("inputs 0 and {} must have equally many dimensions, and at least one.", input);
}

// An index may be shorter than the input in any dimension, whose shards would then not line up.
std::string gather_rule(const OperatorCall& call, std::string_view) {
  call.expect_inputs(2, 2);
  expect_equal_ndim(call, 1);
  const int along = call.dimension("dim");
  DimensionNames index = DimensionNames(call.ndim()).with(along, "i");
  std::string notes;
  for (int dimension = 0; dimension < call.ndim(); ++dimension) {
    if (dimension == along || call.shapes[1][dimension] == call.shapes[0][dimension]) continue;
    index.each[dimension] = fmt::format("i{}", dimension);
    notes += fmt::format("; i{}: whole", dimension);
  }
  return fmt::format("{0}, {1} -> {1}; v: sum, masked by offset{2}; moves: 0",
                     DimensionNames(call.ndim()).with(along, "v").text(), index.text(), notes);
}

std::string scatter_rule(const OperatorCall& call, std::string_view) {
  call.expect_inputs(2, 3);
  for (int input = 1; input < call.inputs(); ++input) expect_equal_ndim(call, input);
  const int along = call.dimension("dim");
  std::vector<DimensionNames> names(call.inputs(), DimensionNames(call.ndim()));
  std::string notes;
  for (int dimension = 0; dimension < call.ndim(); ++dimension) {
    const auto fits = [&](const Extents& x) { return x[dimension] == call.shapes[0][dimension]; };
    if (dimension != along && std::ranges::all_of(call.shapes, fits)) continue;
    notes += fmt::format("; d{}: whole", dimension);
    for (int input = 1; input < call.inputs(); ++input)
      names[input].each[dimension] += fmt::format("_{}", input);
  }
  std::string text = names[0].text();
  for (int input = 1; input < call.inputs(); ++input) text += ", " + names[input].text();
  return fmt::format("{} -> {}{}", text, names[0].text(), notes);
}

// `form` takes the input, the index, and the input with the index's dimension in place of `dim`.
std::string index_rule(const OperatorCall& call, std::string_view form) {
  call.expect_inputs(2, 3);
  const int along = call.dimension("dim");
  if (call.ndim() == 0) refuse("the input must have at least one dimension.");
  const DimensionNames names(call.ndim());
  return fmt::format(fmt::runtime(form), names.with(along, "v").text(), call.ndim(1) > 0 ? "i" : "",
                     names.with(along, "i").text(), call.inputs() == 3 ? ", " : "");
}

std::string repeat_rule(const OperatorCall& call, std::string_view argument) {
  Extents repeats = call.integers(argument);
  if (argument == "repeats" && count_of(repeats) < call.ndim()) {
    refuse("repeats must list each of the input's {} dimensions.", call.ndim());
  }
  while (count_of(repeats) < call.ndim()) repeats.insert(repeats.begin(), 1);
  const DimensionNames names(call.ndim());
  DimensionNames after(0);
  std::string notes;
  for (int index = 0; index < count_of(repeats); ++index) {
    if (repeats[index] < 0) refuse("{} must not be negative.", argument);
    const int own = index - count_of(repeats) + call.ndim();
    if (own >= 0 && repeats[index] == 1) {
      after.each.push_back(names.each[own]);
      continue;
    }
    after.each.push_back(fmt::format("(r{} {})", index, own >= 0 ? names.each[own] : ""));
    notes += fmt::format("; r{} = {}", index, repeats[index]);
  }
  return fmt::format("{} -> {}{}; moves: 0", names.text(), after.text(), notes);
}

std::string repeat_interleave_rule(const OperatorCall& call, std::string_view) {
  const int along = call.dimension("dim");
  if (call.ndim() == 0) refuse("the input must have at least one dimension.");
  const DimensionNames names(call.ndim());
  return fmt::format("{} -> {}; moves: 0", names.text(),
                     names.with(along, fmt::format("(d{} repeats)", along)).text());
}

std::string reordering_rule(const OperatorCall& call, std::string_view) {
  const DimensionNames names(call.ndim());
  std::string notes;
  for (const int dimension : call.dimensions("dims"))
    notes += fmt::format("; d{}: whole", dimension);
  return fmt::format("{0} -> {0}{1}; moves: 0", names.text(), notes);
}

constexpr BuiltInRule indexing_table[] = {
    {"gather", "", gather_rule},
    {"scatter scatter_add scatter_reduce", "", scatter_rule},
    {"index_select", "{0}, {1} -> {2}; v: sum, masked by offset; moves: 0", index_rule},
    {"index_add", "{0}, {1}, {2} -> {0}; v: whole; i: sum; bias: 0; linear: 0 2", index_rule},
    {"index_copy index_reduce", "{0}, {1}, {2} -> {0}; v: whole", index_rule},
    {"index_fill", "{0}, {1}{3} -> {0}; v: whole", index_rule},
    {"repeat", "repeats", repeat_rule},
    {"tile", "dims", repeat_rule},
    {"repeat_interleave", "", repeat_interleave_rule},
    {"flip roll", "", reordering_rule},
};

}  // namespace

std::span<const BuiltInRule> indexing_rules() { return indexing_table; }

}  // namespace shoal::layouts
