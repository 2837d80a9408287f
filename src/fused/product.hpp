// Computes a fused call's matrix product in tiles, between which the transfer can go on.
#pragma once

#include <cstddef>

#include "fused/fused_op.hpp"
#include "fused/onednn.hpp"
#include "fused/workspace.hpp"

namespace shoal::detail {

// A matrix product, in bands of rows that may be taken in any order, and a tile at a time. The
// tiles depend only on the sizes and the threads, so a repeated call gives the same bits.
class Product {
 public:
  explicit Product(const FusedOp::Setting& setting) : setting_(setting) {}

  void start(const Matmul& matmul, std::size_t rows, std::byte* out, int thread_limit);
  std::size_t band_rows() const { return band_rows_; }
  std::size_t bands() const { return bands_; }
  // Computes the next tile of `band`, whose rows of the left matrix start at `left`. True if that
  // was its last, and another band may follow.
  bool advance(std::size_t band, const std::byte* left);

 private:
  struct TileShape {
    std::size_t rows = 0;
    std::size_t inner = 0;
    std::size_t columns = 0;
  };
  using Floats = OneDnn::MatrixView<const float>;

  TileShape tile_for(std::size_t rows) const;
  void multiply(const std::byte* left, TileShape at, TileShape size);
  Floats as_floats(const std::byte* matrix, std::size_t stride, std::size_t row, std::size_t column,
                   std::size_t rows, std::size_t columns, Workspace<float>& space) const;

  FusedOp::Setting setting_;
  Matmul matmul_;
  DataType type_ = DataType::float32;
  std::size_t rows_ = 0;
  std::byte* out_ = nullptr;
  std::size_t band_rows_ = 0;
  std::size_t bands_ = 0;
  int threads_ = 1;
  TileShape tile_;
  TileShape cursor_;  // Within the band.
  Workspace<float> wide_left_;
  Workspace<float> wide_right_;
  Workspace<float> wide_out_;
};

}  // namespace shoal::detail
