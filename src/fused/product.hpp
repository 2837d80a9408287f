// Computes a fused call's matrix product in tiles, between which the transfer can go on.
#pragma once

#include <cstddef>
#include <vector>

#include "fused/fused_op.hpp"
#include "fused/product_epilogue.hpp"
#include "fused/tile_multiplier.hpp"
#include "fused/workspace.hpp"

namespace shoal::detail {

// Some rows of the left matrix, and their scales.
struct LeftRows {
  LeftRows from(std::size_t row) const {
    return {matrix.from(row), scales == nullptr ? nullptr : scales + row * scale_stride,
            scale_stride};
  }

  InputMatrix matrix;
  const std::byte* scales = nullptr;  // float32, at any alignment. Null for none.
  std::size_t scale_stride = 0;       // In bytes. 0 if all rows have one scale.
};

// A matrix product, in bands of rows that may be taken in any order, and a tile at a time. The
// tiles depend only on the arguments' sizes and types and on the threads, so a repeated call gives
// the same bits.
class Product {
 public:
  explicit Product(const FusedOp::Setting& setting)
      : setting_(setting),
        library_(OneDnn::get("matmul")),
        multiplier_(library_, setting.kernels),
        epilogue_(setting.kernels) {}

  void start(const Matmul& matmul, std::size_t rows, std::byte* out, DataType out_type,
             int thread_limit);
  std::size_t band_rows() const { return band_rows_; }
  std::size_t bands() const { return bands_; }
  // Computes the next tile of `band`, whose rows are `left`. True if that was its last, and another
  // band may follow.
  bool advance(std::size_t band, LeftRows left);

 private:
  struct TileShape {
    std::size_t rows = 0;
    std::size_t inner = 0;
    std::size_t columns = 0;
  };

  TileShape tile_for(std::size_t rows) const;
  void multiply(LeftRows left, TileShape at, TileShape size, const OpenMpTeam& team);
  void finish(LeftRows left, TileShape at, const Gemm& gemm, const OpenMpTeam& team);

  FusedOp::Setting setting_;
  const OneDnn& library_;
  TileMultiplier multiplier_;
  ProductEpilogue epilogue_;
  Matmul matmul_;
  std::size_t rows_ = 0;
  OutputMatrix out_;
  std::size_t band_rows_ = 0;
  std::size_t bands_ = 0;
  int threads_ = 1;
  GemmMethod method_ = GemmMethod::float32;
  TileShape tile_;
  TileShape cursor_;  // Within the band.
  Workspace<std::byte> sums_;
  std::vector<float> left_sums_;  // Of the tile's rows.
};

}  // namespace shoal::detail
