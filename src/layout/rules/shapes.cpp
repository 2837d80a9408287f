// Operators that only move elements, so that any partial value passes through them.
#include <numeric>

#include "layout/pieces.hpp"
#include "layout/rules/rules.hpp"

namespace shoal::layouts {
namespace {

// A plan holds a layout for each output.
constexpr std::int64_t max_outputs = 1 << 20;

std::string moving(const std::string& input, const std::string& output,
                   std::string_view notes = "") {
  return fmt::format("{} -> {}{}; moves: 0", input, output, notes);
}

int cut_dimension(const Request& request, std::optional<std::int64_t> fallback = 0) {
  const int dimension = request.dimension("dim", fallback);
  if (request.rank() == 0) refuse("the input must have at least one dimension.");
  return dimension;
}

void expect_few_outputs(std::int64_t count) {
  if (count > max_outputs) refuse("{} outputs are more than the {} allowed.", count, max_outputs);
}

std::string sections_rule(const Request& request, int dimension, const Extents& sections) {
  const Names names = Names(request.rank()).with(dimension, "v");
  std::vector<std::string> outputs;
  std::string notes;
  std::int64_t start = 0;
  for (const std::int64_t length : sections) {
    const std::string name = fmt::format("v{}", outputs.size());
    outputs.push_back(names.with(dimension, name).text());
    notes += fmt::format("; {} = v[{}:{}]", name, start, start + length);
    start += length;
  }
  return moving(names.text(), join(outputs, ", "), notes);
}

Extents sections_of(std::int64_t length, std::int64_t size) {
  if (length == 0) return {0};
  expect_few_outputs(divide_up(length, size));
  Extents sections(length / size, size);
  if (length % size != 0) sections.push_back(length % size);
  return sections;
}

std::string split_rule(const Request& request, std::string_view) {
  const int dimension = cut_dimension(request);
  const std::int64_t length = request.shapes[0][dimension];
  const std::string_view name =
      request.spelling({"split_size_or_sections", "split_size", "split_sizes"});
  const Extents sections = request.integers(name);
  if (std::holds_alternative<std::int64_t>(*request.find(name))) {
    if (sections[0] < (length > 0 ? 1 : 0))
      refuse("{} must be positive, but is {}.", name, sections[0]);
    return sections_rule(request, dimension, sections_of(length, sections[0]));
  }
  std::int64_t left = length;
  for (const std::int64_t each : sections) left = each < 0 || each > left ? -1 : left - each;
  if (left != 0 || sections.empty()) {
    refuse("the sections ({}) must be lengths that sum to {}, that of dimension {}.",
           join(sections, ", "), length, dimension);
  }
  return sections_rule(request, dimension, sections);
}

std::string chunk_rule(const Request& request, std::string_view) {
  const int dimension = cut_dimension(request);
  const std::int64_t length = request.shapes[0][dimension];
  const std::int64_t chunks = request.integer("chunks");
  if (chunks < 1) refuse("chunks must be positive, but is {}.", chunks);
  if (length == 0) expect_few_outputs(chunks);
  return sections_rule(
      request, dimension,
      length == 0 ? Extents(chunks) : sections_of(length, divide_up(length, chunks)));
}

std::string slice_of(const Request& request, const OperatorPlan::Range& range) {
  const Names names = Names(request.rank()).with(range.dimension, "v");
  const std::string step = range.step == 1 ? "" : fmt::format(":{}", range.step);
  return moving(names.text(), names.with(range.dimension, "w").text(),
                fmt::format("; w = v[{}:{}{}]", range.start, range.stop, step));
}

std::string slice_rule(const Request& request, std::string_view) {
  const int dimension = cut_dimension(request);
  const std::int64_t length = request.shapes[0][dimension];
  const auto bound = [&](std::string_view name, std::int64_t fallback) {
    const std::int64_t index = request.integer(name, fallback);
    return std::clamp<std::int64_t>(index < 0 ? index + length : index, 0, length);
  };
  const std::int64_t start = bound("start", 0);
  const std::int64_t step = request.integer("step", 1);
  if (step < 1) refuse("step must be positive, but is {}.", step);
  return slice_of(request, {dimension, start, std::max(start, bound("end", length)),
                            std::min(step, length + 1)});
}

std::string narrow_rule(const Request& request, std::string_view) {
  const int dimension = cut_dimension(request, std::nullopt);
  const std::int64_t whole = request.shapes[0][dimension];
  const std::int64_t given = request.integer("start");
  const std::int64_t start = given < 0 ? given + whole : given;
  const std::int64_t length = request.integer("length");
  if (start < 0 || length < 0 || length > whole - start) {
    refuse("start {} with length {} is out of range for a length of {}.", given, length, whole);
  }
  return slice_of(request, {dimension, start, start + length});
}

std::string select_rule(const Request& request, std::string_view) {
  const int dimension = cut_dimension(request, std::nullopt);
  const std::int64_t length = request.shapes[0][dimension];
  const std::int64_t index = request.integer("index");
  if (index < -length || index >= length) {
    refuse("index {} is out of range for dimension {}, of length {}.", index, dimension, length);
  }
  const Names names(request.rank());
  return moving(names.text(), names.with(dimension, "").text());
}

std::string unbind_rule(const Request& request, std::string_view) {
  const int dimension = cut_dimension(request);
  const std::int64_t length = request.shapes[0][dimension];
  if (length == 0) refuse("dimension {} is empty, so there is no output.", dimension);
  expect_few_outputs(length);
  const Names names(request.rank());
  const std::vector<std::string> outputs(length, names.with(dimension, "").text());
  return moving(names.text(), join(outputs, ", "));
}

std::string cat_rule(const Request& request, std::string_view) {
  // torch lets an empty vector join tensors of any rank.
  int rank = 0;
  for (int input = 0; input < request.inputs(); ++input) rank = std::max(rank, request.rank(input));
  if (rank == 0) refuse("scalars cannot be concatenated.");
  const int dimension = wrap_dimension(request.integer("dim", 0), rank);
  const Names names(rank);
  std::vector<std::string> inputs;
  std::vector<std::string> parts;
  for (const Extents& shape : request.shapes) {
    const bool skipped = rank > 1 && shape == Extents{0};
    if (!skipped) parts.push_back(fmt::format("v{}", inputs.size()));
    inputs.push_back(skipped ? "e" : names.with(dimension, parts.back()).text());
  }
  return fmt::format("{} -> {}; v = {}; moves: {}", join(inputs, ", "),
                     names.with(dimension, "v").text(), join(parts, " + "), all_inputs(request));
}

Names with_inserted(const Request& request, std::optional<std::int64_t> fallback,
                    const char* name) {
  Names names(request.rank());
  const int dimension = wrap_dimension(request.integer("dim", fallback), request.rank() + 1);
  names.each.insert(names.each.begin() + dimension, name);
  return names;
}

std::string stack_rule(const Request& request, std::string_view) {
  const std::vector<std::string> inputs(request.inputs(), Names(request.rank()).text());
  return fmt::format("{} -> {}; n = {}; moves: {}", join(inputs, ", "),
                     with_inserted(request, 0, "n").text(), request.inputs(), all_inputs(request));
}

std::string unsqueeze_rule(const Request& request, std::string_view) {
  return moving(Names(request.rank()).text(), with_inserted(request, std::nullopt, "1").text());
}

std::string squeeze_rule(const Request& request, std::string_view) {
  const Names names(request.rank());
  Names left = names;
  const bool none = request.find("dim") != nullptr && request.integers("dim").empty();
  for (const int dimension : request.dimensions("dim")) {
    if (!none && request.shapes[0][dimension] == 1) left.each[dimension].clear();
  }
  return moving(names.text(), left.text());
}

std::string swapped(const Request& request, int a, int b) {
  const Names names(request.rank());
  Names after = names;
  if (a != b) std::swap(after.each[a], after.each[b]);
  return moving(names.text(), after.text());
}

std::string transpose_rule(const Request& request, std::string_view) {
  return swapped(request, request.dimension("dim0"), request.dimension("dim1"));
}

std::string t_rule(const Request& request, std::string_view) {
  if (request.rank() > 2) refuse("the input has {} dimensions, but may have 2.", request.rank());
  return swapped(request, 0, request.rank() == 2 ? 1 : 0);
}

std::string permute_rule(const Request& request, std::string_view) {
  if (count_of(request.integers("dims")) != request.rank()) {
    refuse("dims must list each of the input's {} dimensions.", request.rank());
  }
  const Names names(request.rank());
  Names after(0);
  for (const int dimension : request.dimensions("dims"))
    after.each.push_back(names.each[dimension]);
  return moving(names.text(), after.text());
}

std::string expand_rule(const Request& request, std::string_view) {
  const Extents& shape = request.shapes[0];
  const Extents wanted = request.integers(request.spelling({"size", "sizes", "shape"}));
  const int added = count_of(wanted) - count_of(shape);
  const Names names(request.rank());
  Names after(0);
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
  return moving(names.text(), after.text(), notes);
}

// Writes two shapes of one size as products of the same factors, as far as they have any in common.
class Refactoring {
 public:
  Refactoring(const Extents& from, const Extents& to) : from_{from}, to_{to} {
    if (has(from, 0)) {
      while (!from_.done()) take(from_);
      while (!to_.done()) take(to_);
    }
    while (!from_.done() || !to_.done()) advance();
  }

  std::string rule() const { return moving(from_.text(), to_.text(), notes_); }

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

    Extents left;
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
  const auto open = std::find(shape.begin(), shape.end(), -1);
  if (open != shape.end()) *open = 1;
  if (has(shape, -1)) refuse("only one length of ({}) may be -1.", join(wanted, ", "));
  const std::int64_t known = element_count(shape);
  if (open != shape.end() ? known == 0 || count % known != 0 : known != count) {
    refuse("{} elements cannot have the shape ({}).", count, join(wanted, ", "));
  }
  if (open != shape.end()) *open = count / known;
  return shape;
}

// Replaces the dimensions from `first` up to `last`.
std::string reshaping(const Extents& shape, int first, int last, const Extents& wanted) {
  Extents after(shape.begin(), shape.begin() + first);
  const std::int64_t count = element_count({shape.begin() + first, shape.begin() + last});
  for (const std::int64_t length : with_count(wanted, count)) after.push_back(length);
  for (int rest = last; rest < count_of(shape); ++rest) after.push_back(shape[rest]);
  return Refactoring(shape, after).rule();
}

std::string reshape_rule(const Request& request, std::string_view) {
  return reshaping(request.shapes[0], 0, request.rank(),
                   request.integers(request.spelling({"shape", "size"})));
}

std::string flatten_rule(const Request& request, std::string_view) {
  const int first = request.dimension("start_dim", 0);
  const int last = request.dimension("end_dim", -1);
  if (first > last) refuse("start_dim {} comes after end_dim {}.", first, last);
  return reshaping(request.shapes[0], first, std::min(last + 1, request.rank()), {-1});
}

std::string unflatten_rule(const Request& request, std::string_view) {
  const int dimension = cut_dimension(request, std::nullopt);
  return reshaping(request.shapes[0], dimension, dimension + 1, request.integers("sizes"));
}

constexpr BuiltIn shape_table[] = {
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

std::span<const BuiltIn> shape_rules() { return shape_table; }

}  // namespace shoal::layouts
