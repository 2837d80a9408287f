// The rules of operators that only move elements, so that any partial value passes through them.
#include <numeric>

#include "layout/pieces.hpp"
#include "layout/rules/rules.hpp"

namespace shoal::layouts {
namespace {

// A plan holds a layout for each output.
constexpr std::int64_t max_outputs = 1 << 20;

std::string movement_rule(const std::string& input, const std::string& output,
                          std::string_view notes = "") {
  return fmt::format("{} -> {}{}; moves: 0", input, output, notes);
}

int cut_dimension(const OperatorCall& call, std::optional<std::int64_t> fallback = 0) {
  const int dimension = call.dimension("dim", fallback);
  if (call.ndim() == 0) refuse("the input must have at least one dimension.");
  return dimension;
}

void expect_few_outputs(std::int64_t count) {
  if (count > max_outputs) refuse("{} outputs are more than the {} allowed.", count, max_outputs);
}

std::string sections_rule(const OperatorCall& call, int dimension, const Extents& sections) {
  const DimensionNames names = DimensionNames(call.ndim()).with(dimension, "v");
  std::vector<std::string> outputs;
  std::string notes;
  std::int64_t start = 0;
  for (const std::int64_t length : sections) {
    const std::string name = fmt::format("v{}", outputs.size());
    outputs.push_back(names.with(dimension, name).text());
    notes += fmt::format("; {} = v[{}:{}]", name, start, start + length);
    start += length;
  }
  return movement_rule(names.text(), join(outputs, ", "), notes);
}

Extents sections_of(std::int64_t length, std::int64_t size) {
  if (length == 0) return {0};
  expect_few_outputs(divide_up(length, size));
  Extents sections(length / size, size);
  if (length % size != 0) sections.push_back(length % size);
  return sections;
}

std::string split_rule(const OperatorCall& call, std::string_view) {
  const int dimension = cut_dimension(call);
  const std::int64_t length = call.shapes[0][dimension];
  const std::string_view name =
      call.name_used({"split_size_or_sections", "split_size", "split_sizes"});
  const Extents sections = call.integers(name);
  if (std::holds_alternative<std::int64_t>(*call.find(name))) {
    if (sections[0] < (length > 0 ? 1 : 0))
      refuse("{} must be positive, but is {}.", name, sections[0]);
    return sections_rule(call, dimension, sections_of(length, sections[0]));
  }
  std::int64_t left = length;
  for (const std::int64_t each : sections) left = each < 0 || each > left ? -1 : left - each;
  if (left != 0 || sections.empty()) {
    refuse("the sections ({}) must be lengths that sum to {}, that of dimension {}.",
           join(sections, ", "), length, dimension);
  }
  return sections_rule(call, dimension, sections);
}

std::string chunk_rule(const OperatorCall& call, std::string_view) {
  const int dimension = cut_dimension(call);
  const std::int64_t length = call.shapes[0][dimension];
  const std::int64_t chunks = call.integer("chunks");
  if (chunks < 1) refuse("chunks must be positive, but is {}.", chunks);
  if (length == 0) expect_few_outputs(chunks);
  return sections_rule(
      call, dimension,
      length == 0 ? Extents(chunks) : sections_of(length, divide_up(length, chunks)));
}

std::string slice_of(const OperatorCall& call, const OperatorPlan::Range& range) {
  const DimensionNames names = DimensionNames(call.ndim()).with(range.dimension, "v");
  const std::string step = range.step == 1 ? "" : fmt::format(":{}", range.step);
  return movement_rule(names.text(), names.with(range.dimension, "w").text(),
                       fmt::format("; w = v[{}:{}{}]", range.start, range.stop, step));
}

std::string slice_rule(const OperatorCall& call, std::string_view) {
  const int dimension = cut_dimension(call);
  const std::int64_t length = call.shapes[0][dimension];
  const auto bound = [&](std::string_view name, std::int64_t fallback) {
    const std::int64_t index = call.integer(name, fallback);
    return std::clamp<std::int64_t>(index < 0 ? index + length : index, 0, length);
  };
  const std::int64_t start = bound("start", 0);
  const std::int64_t step = call.integer("step", 1);
  if (step < 1) refuse("step must be positive, but is {}.", step);
  return slice_of(
      call, {dimension, start, std::max(start, bound("end", length)), std::min(step, length + 1)});
}

std::string narrow_rule(const OperatorCall& call, std::string_view) {
  const int dimension = cut_dimension(call, std::nullopt);
  const std::int64_t whole = call.shapes[0][dimension];
  const std::int64_t given = call.integer("start");
  const std::int64_t start = given < 0 ? given + whole : given;
  const std::int64_t length = call.integer("length");
  if (start < 0 || length < 0 || length > whole - start) {
    refuse("start {} with length {} is out of range for a length of {}.", given, length, whole);
  }
  return slice_of(call, {dimension, start, start + length});
}

std::string select_rule(const OperatorCall& call, std::string_view) {
  const int dimension = cut_dimension(call, std::nullopt);
  const std::int64_t length = call.shapes[0][dimension];
  const std::int64_t index = call.integer("index");
  if (index < -length || index >= length) {
    refuse("index {} is out of range for dimension {}, of length {}.", index, dimension, length);
  }
  const DimensionNames names(call.ndim());
  return movement_rule(names.text(), names.with(dimension, "").text());
}

std::string unbind_rule(const OperatorCall& call, std::string_view) {
  const int dimension = cut_dimension(call);
  const std::int64_t length = call.shapes[0][dimension];
  if (length == 0) refuse("dimension {} is empty, so there is no output.", dimension);
  expect_few_outputs(length);
  const DimensionNames names(call.ndim());
  const std::vector<std::string> outputs(length, names.with(dimension, "").text());
  return movement_rule(names.text(), join(outputs, ", "));
}

// As "0 1 2".
std::string all_inputs(const OperatorCall& call) {
  std::string text = "0";
  for (int input = 1; input < call.inputs(); ++input) text += fmt::format(" {}", input);
  return text;
}

std::string cat_rule(const OperatorCall& call, std::string_view) {
  // torch lets an empty vector join tensors of any rank.
  int ndim = 0;
  for (int input = 0; input < call.inputs(); ++input) ndim = std::max(ndim, call.ndim(input));
  if (ndim == 0) refuse("scalars cannot be concatenated.");
  const int dimension = wrap_dimension(call.integer("dim", 0), ndim);
  const DimensionNames names(ndim);
  std::vector<std::string> inputs;
  std::vector<std::string> parts;
  for (const Extents& shape : call.shapes) {
    const bool skipped = ndim > 1 && shape == Extents{0};
    if (!skipped) parts.push_back(fmt::format("v{}", inputs.size()));
    inputs.push_back(skipped ? "e" : names.with(dimension, parts.back()).text());
  }
  return fmt::format("{} -> {}; v = {}; moves: {}", join(inputs, ", "),
                     names.with(dimension, "v").text(), join(parts, " + "), all_inputs(call));
}

DimensionNames with_inserted(const OperatorCall& call, std::optional<std::int64_t> fallback,
                             const char* name) {
  DimensionNames names(call.ndim());
  const int dimension = wrap_dimension(call.integer("dim", fallback), call.ndim() + 1);
  names.each.insert(names.each.begin() + dimension, name);
  return names;
}

std::string stack_rule(const OperatorCall& call, std::string_view) {
  const std::vector<std::string> inputs(call.inputs(), DimensionNames(call.ndim()).text());
  return fmt::format("{} -> {}; n = {}; moves: {}", join(inputs, ", "),
                     with_inserted(call, 0, "n").text(), call.inputs(), all_inputs(call));
}

std::string unsqueeze_rule(const OperatorCall& call, std::string_view) {
  return movement_rule(DimensionNames(call.ndim()).text(),
                       with_inserted(call, std::nullopt, "1").text());
}

std::string squeeze_rule(const OperatorCall& call, std::string_view) {
  const DimensionNames names(call.ndim());
  DimensionNames left = names;
  const bool none = call.find("dim") != nullptr && call.integers("dim").empty();
  for (const int dimension : call.dimensions("dim")) {
    if (!none && call.shapes[0][dimension] == 1) left.each[dimension].clear();
  }
  return movement_rule(names.text(), left.text());
}

std::string swapped(const OperatorCall& call, int a, int b) {
  const DimensionNames names(call.ndim());
  DimensionNames after = names;
  if (a != b) std::swap(after.each[a], after.each[b]);
  return movement_rule(names.text(), after.text());
}

std::string transpose_rule(const OperatorCall& call, std::string_view) {
  return swapped(call, call.dimension("dim0"), call.dimension("dim1"));
}

std::string t_rule(const OperatorCall& call, std::string_view) {
  if (call.ndim() > 2) refuse("the input has {} dimensions, but may have 2.", call.ndim());
  return swapped(call, 0, call.ndim() == 2 ? 1 : 0);
}

std::string permute_rule(const OperatorCall& call, std::string_view) {
  if (count_of(call.integers("dims")) != call.ndim()) {
    refuse("dims must list each of the input's {} dimensions.", call.ndim());
  }
  const DimensionNames names(call.ndim());
  DimensionNames after(0);
  for (const int dimension : call.dimensions("dims")) after.each.push_back(names.each[dimension]);
  return movement_rule(names.text(), after.text());
}

std::string expand_rule(const OperatorCall& call, std::string_view) {
  const Extents& shape = call.shapes[0];
  const Extents wanted = call.integers(call.name_used({"size", "sizes", "shape"}));
  const int added = count_of(wanted) - count_of(shape);
  const DimensionNames names(call.ndim());
  DimensionNames after(0);
  std::string notes;
  bool fits = added >= 0;
  for (int index = 0; index < count_of(wanted) && fits; ++index) {
    const int own = index - added;
    if (own >= 0 && (wanted[index] == -1 || wanted[index] == shape[own])) {
      after.each.push_back(names.each[own]);
      continue;
    }
    fits = wanted[index] >= 0 && (own < 0 || shape[own] == 1);
    after.each.push_back(fmt::format("e{}", index));
    notes += fmt::format("; e{} = {}", index, wanted[index]);
  }
  if (!fits) refuse("{} cannot be expanded to ({}).", shape_text(shape), join(wanted, ", "));
  return movement_rule(names.text(), after.text(), notes);
}

// Writes two shapes of one size as products of common factors, as far as they have any. For
// example, 6x4 to 2x12 becomes "(f0 f1) f2 -> f0 (f1 f2)".
class ReshapeFactorizer {
 public:
  ReshapeFactorizer(const Extents& from, const Extents& to) : from_{from}, to_{to} {
    if (has(from, 0)) {
      while (!from_.done()) take(from_);
      while (!to_.done()) take(to_);
    }
    while (!from_.done() || !to_.done()) advance();
  }

  std::string rule() const { return movement_rule(from_.text(), to_.text(), notes_); }

 private:
  struct Side {
    bool done() const { return at == left.size(); }
    std::int64_t next() const { return done() ? 0 : left[at]; }
    void add(const std::string& name, std::int64_t length) {
      open.push_back(name);
      if (length != left[at]) {
        left[at] /= length;
        return;
      }
      dimensions.push_back(open.size() == 1 ? name : "(" + join(open, " ") + ")");
      open.clear();
      ++at;
    }
    std::string text() const { return join(dimensions, " "); }

    Extents left;  // For each dimension, what remains to be factored.
    std::size_t at = 0;
    std::vector<std::string> open{};
    std::vector<std::string> dimensions{};
  };

  std::string factor(std::int64_t length) {
    std::string name = fmt::format("f{}", factors_++);
    notes_ += fmt::format("; {} = {}", name, length);
    return name;
  }

  // Gives the rest of the side's dimension a factor of its own, which no rank can shard.
  std::int64_t take(Side& side) {
    const std::int64_t length = side.next();
    side.add(factor(length), length);
    return length;
  }

  void advance() {
    const std::int64_t a = from_.next();
    const std::int64_t b = to_.next();
    const std::int64_t common = std::gcd(a, b);
    if ((a == 1) != (b == 1)) {
      take(a == 1 ? from_ : to_);
    } else if (common > 1 || a == 1) {
      const std::string name = factor(common);
      from_.add(name, common);
      to_.add(name, common);
    } else {
      std::int64_t before = take(from_);
      std::int64_t after = take(to_);
      while (before != after) {
        if (before < after) before *= take(from_);
        if (after < before) after *= take(to_);
      }
    }
  }

  Side from_;
  Side to_;
  int factors_ = 0;
  std::string notes_;
};

// Fills in a length of -1.
Extents with_count(const Extents& wanted, std::int64_t count) {
  Extents shape = wanted;
  const auto open = std::ranges::find(shape, -1);
  if (open != shape.end()) *open = 1;
  if (has(shape, -1)) refuse("only one length of ({}) may be -1.", join(wanted, ", "));
  const std::int64_t known = element_count(shape);
  if (open != shape.end() ? known == 0 || count % known != 0 : known != count) {
    refuse("{} elements cannot have the shape ({}).", count, join(wanted, ", "));
  }
  if (open != shape.end()) *open = count / known;
  return shape;
}

// The rule that reshapes the dimensions [first, last) to `wanted`.
std::string reshaping(const Extents& shape, int first, int last, const Extents& wanted) {
  Extents after(shape.begin(), shape.begin() + first);
  const std::int64_t count = element_count({shape.begin() + first, shape.begin() + last});
  for (const std::int64_t length : with_count(wanted, count)) after.push_back(length);
  for (int rest = last; rest < count_of(shape); ++rest) after.push_back(shape[rest]);
  return ReshapeFactorizer(shape, after).rule();
}

std::string reshape_rule(const OperatorCall& call, std::string_view) {
  return reshaping(call.shapes[0], 0, call.ndim(),
                   call.integers(call.name_used({"shape", "size"})));
}

std::string flatten_rule(const OperatorCall& call, std::string_view) {
  const int first = call.dimension("start_dim", 0);
  const int last = call.dimension("end_dim", -1);
  if (first > last) refuse("start_dim {} comes after end_dim {}.", first, last);
  return reshaping(call.shapes[0], first, std::min(last + 1, call.ndim()), {-1});
}

std::string unflatten_rule(const OperatorCall& call, std::string_view) {
  const int dimension = cut_dimension(call, std::nullopt);
  return reshaping(call.shapes[0], dimension, dimension + 1, call.integers("sizes"));
}

constexpr BuiltInRule shape_table[] = {
    {"split split_with_sizes", "", split_rule},
    {"chunk", "", chunk_rule},
    {"slice", "", slice_rule},
    {"narrow", "", narrow_rule},
    {"select", "", select_rule},
    {"unbind", "", unbind_rule},
    {"cat concat concatenate", "", cat_rule},
    {"stack", "", stack_rule},
    {"squeeze", "", squeeze_rule},
    {"unsqueeze", "", unsqueeze_rule},
    {"transpose", "", transpose_rule},
    {"t", "", t_rule},
    {"permute", "", permute_rule},
    {"expand", "", expand_rule},
    {"reshape view", "", reshape_rule},
    {"flatten", "", flatten_rule},
    {"unflatten", "", unflatten_rule},
};

}  // namespace

std::span<const BuiltInRule> shape_rules() { return shape_table; }

}  // namespace shoal::layouts
