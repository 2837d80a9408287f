// Matrix products of few rows. They take as long as reading the right matrix does, so it is read
// once, where it lies, and widened in registers. The caller sets the default floating-point mode.
#pragma once

#include <cstddef>

#include "shoal/types.hpp"

namespace shoal::detail {

// Each row of floats must have room for a multiple of this many.
inline constexpr std::size_t thin_gemm_padding = 32;

// `sums += left x right`. Strides count elements. The bits of a column's sums do not depend on
// which other columns the call has.
struct ThinGemm {
  std::size_t rows;
  std::size_t inner;
  std::size_t columns;
  const float* left;
  std::size_t left_stride;
  const std::byte* right;
  std::size_t right_stride;
  float* sums;  // The padding may be overwritten.
  std::size_t sums_stride;
};

// For one type of right matrix.
struct ThinGemmKernels {
  void (*multiply)(const ThinGemm&);
  // The right matrix is `columns` x `inner`, and each row of the left has been through `arrange`.
  void (*multiply_transposed)(const ThinGemm&);
  // Puts a row in the order in which the right matrix is widened, and clears its padding.
  void (*arrange)(float* row, std::size_t count);
};

// For float16, bfloat16 or int8.
const ThinGemmKernels& best_thin_gemm_kernels(DataType right);

}  // namespace shoal::detail
