// What follows a product's sums: its offsets, bias, scales and addend, and the one rounding.
#pragma once

#include <cstddef>
#include <vector>

#include "fused/gemm.hpp"
#include "kernels/kernels.hpp"
#include "shoal/fused.hpp"

namespace shoal::detail {

// Its methods need the default floating-point mode.
class ProductEpilogue {
 public:
  // Some columns of one row of the product.
  struct Run {
    std::size_t row;
    std::size_t column;
    std::size_t count;
    std::byte* sums;  // float32, or int32 if both matrices are int8. They are overwritten.
    float row_scale;
    float left_sum;  // Of the left matrix's row, if `needs_left_sums`.
  };

  explicit ProductEpilogue(const Kernels& kernels) : kernels_(kernels) {}

  void start(const Matmul& matmul, OutputMatrix out);
  // Whether the result is the sums themselves, rounded.
  bool only_rounds() const { return only_rounds_; }
  // An offset of the right matrix adds itself times the sum of a row of the left one. So it can be
  // applied here, and the product can take the int8 values as they are.
  bool needs_left_sums() const { return !offsets_.empty(); }
  float sum_of(const std::byte* left_row) const;
  // Stores the results. Several threads may each finish a run.
  void finish(const Run& run) const;

 private:
  void read_per_column(Input values, std::vector<float>& to) const;
  void scale_integers(const Run& run, std::size_t first, std::size_t count, float* to) const;
  void scale_floats(const Run& run, std::size_t first, std::size_t count, float* values) const;

  const Kernels& kernels_;
  Matmul matmul_;
  OutputMatrix out_;
  bool only_rounds_ = false;
  // Each is empty, or has a value for each column.
  std::vector<float> scales_;
  std::vector<float> offsets_;
  std::vector<float> bias_;
  std::vector<double> integer_bias_;  // A double holds its sum with an int32 exactly.
};

}  // namespace shoal::detail
