// The rules of padding, convolutions and pooling, whose spatial dimensions stay whole.
#include "layout/rules/rules.hpp"

namespace shoal::layouts {
namespace {

// With this bound on every term, no length overflows.
constexpr std::int64_t max_term = 1 << 30;

std::int64_t bounded(std::int64_t value, std::string_view name, std::int64_t least) {
  if (value < least || value > max_term)
    refuse("{} must be from {} to {}, but is {}.", name, least, max_term, value);
  return value;
}

// An argument with a value for each of `count` dimensions, or one for all.
Extents per_dimension(const OperatorCall& call, std::string_view name, int count,
                      std::int64_t least, const Extents& fallback = {}) {
  Extents values = call.find(name) != nullptr || fallback.empty() ? call.integers(name) : fallback;
  if (values.empty()) values = fallback;
  if (values.size() == 1) values = Extents(count, values[0]);
  if (count_of(values) != count) refuse("{} must have 1 or {} values.", name, count);
  for (const std::int64_t value : values) bounded(value, name, least);
  return values;
}

// The spatial dimensions of an input and of its result, with the notes that give their lengths.
struct SpatialParts {
  explicit SpatialParts(const Extents& lengths) {
    for (int index = 0; index < count_of(lengths); ++index) {
      if (lengths[index] < 0) refuse("the input is too small for these arguments.");
      before += fmt::format(" s{}", index);
      after += fmt::format(" t{}", index);
      notes += fmt::format("; t{} = {}", index, lengths[index]);
    }
  }

  std::string before;
  std::string after;
  std::string notes;
};

// Reads the 2 of "2d", and checks that the input has channels and perhaps a batch before those.
int spatial_count(const OperatorCall& call, std::string_view kind) {
  const int count = kind[0] - '0';
  if (call.ndim() != count + 1 && call.ndim() != count + 2)
    refuse("the input must have {} or {} dimensions.", count + 1, count + 2);
  return count;
}

Extents window_counts(const OperatorCall& call, const Extents& kernel, const Extents& step,
                      bool transposed) {
  const int count = count_of(kernel);
  const OperatorArgument* given = call.find("padding");
  const bool named = given != nullptr && std::holds_alternative<std::string>(*given);
  const Extents padding = named ? Extents(count) : per_dimension(call, "padding", count, 0, {0});
  const Extents stride = per_dimension(call, "stride", count, 1, step);
  const Extents dilation = per_dimension(call, "dilation", count, 1, {1});
  const Extents extra = per_dimension(call, "output_padding", count, 0, {0});
  Extents lengths(call.shapes[0].end() - count, call.shapes[0].end());
  if (named && call.word("padding", "") == "same") return lengths;
  for (int i = 0; i < count; ++i) {
    const std::int64_t length = bounded(lengths[i], "a spatial length", 0);
    const std::int64_t span = dilation[i] * (bounded(kernel[i], "a kernel's size", 1) - 1) + 1;
    if (transposed) {
      lengths[i] = (length - 1) * stride[i] - 2 * padding[i] + span + extra[i];
      continue;
    }
    const bool ceil = call.flag("ceil_mode");
    const std::int64_t room = length + 2 * padding[i] - span + (ceil ? stride[i] - 1 : 0);
    lengths[i] = room < 0 ? -1 : room / stride[i] + 1;
    // The last window must not start in the padding.
    if (ceil && (lengths[i] - 1) * stride[i] >= length + padding[i]) --lengths[i];
  }
  return lengths;
}

std::string convolution_rule(const OperatorCall& call, std::string_view kind) {
  call.expect_inputs(2, 3);
  const int count = spatial_count(call, kind);
  if (call.ndim(1) != count + 2) refuse("the weight must have {} dimensions.", count + 2);
  const bool transposed = kind.ends_with("transposed");
  const Extents kernel(call.shapes[1].begin() + 2, call.shapes[1].end());
  const SpatialParts space(window_counts(call, kernel, {1}, transposed));
  const bool grouped = bounded(call.integer("groups", 1), "groups", 1) > 1;
  const std::string in = grouped ? "(groups c)" : "c";
  const std::string out = grouped ? "(groups o)" : "o";
  const bool biased = call.inputs() == 3;
  return fmt::format("... {}{}, {} {}{} -> ... {}{}{}{}{}", in, space.before,
                     transposed ? in + " o" : out + " c", DimensionNames(count).text(),
                     biased ? ", " + out : "", out, space.after, space.notes,
                     grouped ? "" : "; c: sum", biased ? "; bias: 2" : "");
}

std::string pooling_rule(const OperatorCall& call, std::string_view kind) {
  const int count = spatial_count(call, kind);
  const bool adaptive = kind.ends_with("adaptive");
  const Extents sizes = per_dimension(call, adaptive ? "output_size" : "kernel_size", count, 0);
  const SpatialParts space(adaptive ? sizes : window_counts(call, sizes, sizes, false));
  const bool indices = call.flag("return_indices");
  return fmt::format("...{} -> ...{}{}{}{}", space.before, space.after,
                     indices ? ", ..." + space.after : "", space.notes,
                     indices ? "; indices: 1" : "");
}

std::string pad_rule(const OperatorCall& call, std::string_view) {
  const Extents pad = call.integers("pad");
  if (pad.size() % 2 != 0 || count_of(pad) > 2 * call.ndim())
    refuse("pad must have two values for each of at most {} dimensions.", call.ndim());
  const DimensionNames names(call.ndim());
  DimensionNames after = names;
  std::string notes;
  for (int at = 0; at < count_of(pad); at += 2) {
    if (pad[at] == 0 && pad[at + 1] == 0) continue;
    const int dimension = call.ndim() - 1 - at / 2;
    const std::int64_t length = call.shapes[0][dimension] + bounded(pad[at], "pad", -max_term) +
                                bounded(pad[at + 1], "pad", -max_term);
    if (length < 0) refuse("pad takes more from dimension {} than it has.", dimension);
    after.each[dimension] = fmt::format("p{}", dimension);
    notes += fmt::format("; p{} = {}", dimension, length);
  }
  return fmt::format("{} -> {}{}", names.text(), after.text(), notes);
}

constexpr BuiltInRule window_table[] = {
    {"conv1d", "1d", convolution_rule},
    {"conv2d", "2d", convolution_rule},
    {"conv3d", "3d", convolution_rule},
    {"conv_transpose1d", "1d transposed", convolution_rule},
    {"conv_transpose2d", "2d transposed", convolution_rule},
    {"conv_transpose3d", "3d transposed", convolution_rule},
    {"avg_pool1d max_pool1d", "1d", pooling_rule},
    {"avg_pool2d max_pool2d", "2d", pooling_rule},
    {"avg_pool3d max_pool3d", "3d", pooling_rule},
    {"adaptive_avg_pool1d adaptive_max_pool1d", "1d adaptive", pooling_rule},
    {"adaptive_avg_pool2d adaptive_max_pool2d", "2d adaptive", pooling_rule},
    {"adaptive_avg_pool3d adaptive_max_pool3d", "3d adaptive", pooling_rule},
    {"pad constant_pad_nd", "", pad_rule},
};

}  // namespace

std::span<const BuiltInRule> window_rules() { return window_table; }

}  // namespace shoal::layouts
