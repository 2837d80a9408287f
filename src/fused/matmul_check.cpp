// Checks the arguments of the fusions with a matrix product.
#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <limits>

#include "fused/matmul.hpp"
#include "fused/onednn.hpp"

namespace shoal::detail {
namespace {

// The most products of two int8 values whose sum always fits in an int32.
constexpr std::size_t max_int8_inner = std::numeric_limits<std::int32_t>::max() / (128 * 128);

struct TypeSet {
  bool has(DataType type) const {
    return (has_floats && (type == DataType::float16 || type == DataType::bfloat16 ||
                           type == DataType::float32)) ||
           std::ranges::find(others, type) != others.end();
  }

  std::string_view text;
  bool has_floats = true;
  std::initializer_list<DataType> others{};
};

const TypeSet float_types{"float16, bfloat16 or float32"};
const TypeSet left_types{"float16, bfloat16, float32 or int8", true, {DataType::int8}};
const TypeSet int8_bias_types{"int32, float16, bfloat16 or float32", true, {DataType::int32}};
const TypeSet row_scale_types{"float32", false, {DataType::float32}};
const TypeSet column_scale_types{
    "float16, bfloat16, float32, int64 or uint64", true, {DataType::int64, DataType::uint64}};

// A checker for a buffer that need not have the input's type.
ArgumentChecker checker_of(const ArgumentChecker& check, std::string_view name, DataType type,
                           const TypeSet& allowed) {
  if (!allowed.has(type)) {
    const bool valid = static_cast<int>(type) < data_type_count;
    check.refuse("the {} is {}, but must be {}", name,
                 valid ? to_string(type) : "of no valid data type", allowed.text);
  }
  return {check.call_name(), type};
}

// It is empty, or has one value, or one for each of `count`.
Argument check_scale(const ArgumentChecker& check, std::string_view name, Input scale,
                     std::size_t count, const TypeSet& allowed) {
  if (scale.count == 0) return {name, {}};
  if (scale.count != 1 && scale.count != count) {
    check.refuse("the {} has {} elements, but needs 1 or {}", name, scale.count, count);
  }
  return checker_of(check, name, scale.type, allowed).required(name, scale, 1, scale.count);
}

// Refuses what the types of the two matrices do not allow.
void check_form(const ArgumentChecker& check, const Matmul& matmul) {
  checker_of(check, "input", matmul.left.type, left_types);
  const bool both_int8 = matmul.left.type == DataType::int8;
  const bool only_right_int8 = !both_int8 && matmul.right.type == DataType::int8;
  if (!both_int8 && (matmul.row_scale.count != 0 || matmul.column_scale.count != 0)) {
    check.refuse("a row or column scale needs two int8 matrices, but the left one is {}",
                 to_string(matmul.left.type));
  }
  if (!only_right_int8 &&
      (matmul.antiquant_scale.count != 0 || matmul.antiquant_offset.count != 0)) {
    check.refuse("an antiquant scale or offset needs a float left matrix and an int8 right one");
  }
  if (only_right_int8 && matmul.antiquant_scale.count == 0 && matmul.columns != 0) {
    check.refuse("only the right matrix is int8, so it needs an antiquant scale");
  }
  if (both_int8 && matmul.inner > max_int8_inner) {
    check.refuse("the inner size is {}, but int8 sums of more than {} terms could overflow",
                 matmul.inner, max_int8_inner);
  }
}

}  // namespace

InnerCollective check_matmul(const ArgumentChecker& check, const Call& call, std::size_t rank,
                             std::size_t size) {
  const auto& [matmul, gather_output] = std::get<MatmulArguments>(*call.fusion);
  const bool gathers = call.collective == Collective::all_gather;
  const bool scatters = call.collective == Collective::reduce_scatter;
  check_form(check, matmul);
  if (scatters && matmul.rows % size != 0) {
    check.refuse("{} rows do not divide among {} ranks", matmul.rows, size);
  }
  const std::size_t rows = gathers ? check.times(matmul.rows, size) : matmul.rows;
  const std::size_t columns = matmul.columns;
  const bool is_integer = call.in.type == DataType::int8;
  const ArgumentChecker as_right = matmul.right.type == DataType::int8
                                       ? ArgumentChecker(check.call_name(), DataType::int8)
                                       : check;
  const ArgumentChecker as_bias = is_integer && matmul.bias.count != 0
                                      ? checker_of(check, "bias", matmul.bias.type, int8_bias_types)
                                      : check;
  const ArgumentChecker as_out =
      is_integer ? checker_of(check, "output", call.out.type, float_types) : check;

  const Argument left = check.required("left matrix", call.in, matmul.rows, matmul.inner);
  check.required("left matrix", matmul.left, matmul.rows, matmul.inner);
  const Argument right = as_right.required("right matrix", matmul.right, matmul.inner, columns);
  const Argument bias = as_bias.optional("bias", matmul.bias, 1, columns);
  const Argument out = as_out.required("output", call.out, scatters ? rows / size : rows, columns);
  if (matmul.addend.count != 0 && matmul.addend.type != call.out.type) {
    check.refuse("the addend must have the output's type, {}", to_string(call.out.type));
  }
  const Argument addend = as_out.optional("addend", matmul.addend, rows, columns);
  const Argument gathered =
      check.optional("gather output", gather_output, gathers ? rows : 0, matmul.inner);
  for (const Argument& each : {left, right, out, gathered}) {
    if (each.begin() % size_of(each.buffer.type) != 0) {
      check.refuse("the {} is not aligned to its elements", each.name);
    }
  }
  const std::initializer_list<Argument> operands{
      right,
      bias,
      addend,
      check_scale(check, "row scale", matmul.row_scale, matmul.rows, row_scale_types),
      check_scale(check, "column scale", matmul.column_scale, columns, column_scale_types),
      check_scale(check, "antiquant scale", matmul.antiquant_scale, columns, float_types),
      check_scale(check, "antiquant offset", matmul.antiquant_offset, columns, float_types)};
  check.apart(out, {left, gathered});
  check.apart(out, operands);
  check.apart(gathered, operands);
  const bool in_place = check.in_place(gathered, left, rank * call.in.count);

  const int threads = OneDnn::get(check.call_name()).thread_limit();
  if (!gathers) {
    return {check.times(rows, columns), call.out.count, columns, !scatters, threads, call.out.type};
  }
  const std::size_t row_length = gathered_row_length(matmul);
  return {check.times(matmul.rows, row_length), check.times(rows, row_length), matmul.inner,
          in_place || row_length != matmul.inner, threads};
}

}  // namespace shoal::detail
