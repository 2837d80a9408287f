#include "fused/product_epilogue.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>

namespace shoal::detail {
namespace {

// A row is taken a piece at a time, which stays in the innermost cache.
using RowPiece = std::array<float, 1024>;

template <class T>
T element_of(Input values, std::size_t index) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(values.data) + index * sizeof(T), sizeof(T));
  return value;
}

}  // namespace

void ProductEpilogue::start(const Matmul& matmul, OutputMatrix out) {
  matmul_ = matmul;
  out_ = out;
  const bool is_integer = matmul.left.type == DataType::int8;
  only_rounds_ =
      matmul.right.type != DataType::int8 && matmul.bias.count == 0 && matmul.addend.count == 0;
  read_per_column(is_integer ? matmul.column_scale : matmul.antiquant_scale, scales_);
  read_per_column(matmul.antiquant_offset, offsets_);
  const bool has_int32_bias = matmul.bias.count != 0 && matmul.bias.type == DataType::int32;
  read_per_column(has_int32_bias ? Input() : matmul.bias, bias_);
  if (!is_integer) return;
  scales_.resize(matmul.columns, 1);
  integer_bias_.assign(bias_.begin(), bias_.end());
  integer_bias_.resize(matmul.columns);
  for (std::size_t i = 0; has_int32_bias && i < matmul.columns; ++i) {
    integer_bias_[i] = element_of<std::int32_t>(matmul.bias, i);
  }
}

void ProductEpilogue::read_per_column(Input values, std::vector<float>& to) const {
  to.resize(values.count);
  if (values.count == 0) return;
  if (is_float(values.type)) {
    kernels_.rows[static_cast<int>(values.type)].widen(static_cast<const std::byte*>(values.data),
                                                       to.data(), values.count);
  } else {
    for (std::size_t i = 0; i < values.count; ++i) {
      to[i] =
          std::bit_cast<float>(static_cast<std::uint32_t>(element_of<std::uint64_t>(values, i)));
    }
  }
  const float for_all = to.front();
  to.resize(matmul_.columns, for_all);
}

float ProductEpilogue::sum_of(const std::byte* left_row) const {
  const DataType type = matmul_.left.type;
  // Several sums, so that each addition need not wait for the one before it.
  std::array<double, 8> sums{};
  for (std::size_t first = 0; first < matmul_.inner; first += std::tuple_size_v<RowPiece>) {
    RowPiece values{};
    const std::size_t count = std::min(values.size(), matmul_.inner - first);
    kernels_.rows[static_cast<int>(type)].widen(left_row + first * size_of(type), values.data(),
                                                count);
    for (std::size_t at = 0; at < count; at += sums.size()) {
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += values[at + i];
    }
  }
  return static_cast<float>(std::accumulate(sums.begin(), sums.end(), 0.0));
}

void ProductEpilogue::scale_integers(const Run& run, std::size_t first, std::size_t count,
                                     float* to) const {
  const auto* sums = reinterpret_cast<const std::int32_t*>(run.sums) + first;
  const double* const bias = &integer_bias_[run.column + first];
  const float* const scales = &scales_[run.column + first];
  const float row_scale = run.row_scale;
  for (std::size_t i = 0; i < count; ++i) {
    to[i] = static_cast<float>(sums[i] + bias[i]) * row_scale * scales[i];
  }
}

void ProductEpilogue::scale_floats(const Run& run, std::size_t first, std::size_t count,
                                   float* values) const {
  const auto apply = [&](const std::vector<float>& per_column, auto operation) {
    if (per_column.empty()) return;
    std::transform(values, values + count, &per_column[run.column + first], values, operation);
  };
  apply(offsets_, [left = run.left_sum](float sum, float offset) { return sum + left * offset; });
  apply(scales_, std::multiplies());
  apply(bias_, std::plus());
}

void ProductEpilogue::finish(const Run& run) const {
  const RowKernels& convert = kernels_.rows[static_cast<int>(out_.type)];
  const InputMatrix addend{static_cast<const std::byte*>(matmul_.addend.data), matmul_.columns,
                           out_.type};
  RowPiece scaled;
  RowPiece added;
  for (std::size_t first = 0; first < run.count; first += scaled.size()) {
    const std::size_t count = std::min(scaled.size(), run.count - first);
    const bool is_integer = matmul_.left.type == DataType::int8;
    float* const values = is_integer ? scaled.data() : reinterpret_cast<float*>(run.sums) + first;
    is_integer ? scale_integers(run, first, count, values)
               : scale_floats(run, first, count, values);
    if (matmul_.addend.count != 0) {
      convert.widen(addend.from(run.row, run.column + first).data, added.data(), count);
      std::transform(values, values + count, added.begin(), values, std::plus());
    }
    std::byte* const to = out_.from(run.row, run.column + first).data;
    if (to != reinterpret_cast<std::byte*>(values)) convert.narrow(values, to, count);
  }
}

}  // namespace shoal::detail
