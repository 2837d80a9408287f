// One tile's product, as data.
#pragma once

#include <cstddef>

#include "shoal/types.hpp"

namespace shoal::detail {

// Row-major, with `stride` elements from one row to the next.
template <class Byte>
struct MatrixView {
  MatrixView from(std::size_t row, std::size_t column = 0) const {
    return {data + (row * stride + column) * size_of(type), stride, type};
  }
  template <class T>
  T* row(std::size_t index) const {
    return reinterpret_cast<T*>(from(index).data);
  }
  operator MatrixView<const Byte>() const { return {data, stride, type}; }

  Byte* data = nullptr;
  std::size_t stride = 0;
  DataType type = DataType::float32;
};
using InputMatrix = MatrixView<const std::byte>;
using OutputMatrix = MatrixView<std::byte>;

// `out = left x right`, or `out += left x right`.
struct Gemm {
  // The right matrix from that element on, whichever way it is stored.
  InputMatrix right_from(std::size_t row, std::size_t column) const {
    return right_is_transposed ? right.from(column, row) : right.from(row, column);
  }
  std::size_t stored_right_rows() const { return right_is_transposed ? columns : inner; }
  std::size_t stored_right_columns() const { return right_is_transposed ? inner : columns; }

  std::size_t rows = 0;
  std::size_t inner = 0;
  std::size_t columns = 0;
  InputMatrix left;
  InputMatrix right;
  bool right_is_transposed = false;
  OutputMatrix out;
  bool accumulates = false;
};

}  // namespace shoal::detail
