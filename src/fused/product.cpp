#include "fused/product.hpp"

#include <algorithm>

namespace shoal::detail {

void Product::start(const Matmul& matmul, std::size_t rows, std::byte* out, int thread_limit) {
  threads_ = std::min(thread_limit, setting_.cores);
  matmul_ = matmul;
  type_ = matmul.right.type;
  rows_ = rows;
  out_ = out;
  // Nothing overlaps the first or last band of each rank's part, so there should be several. But
  // each reads the whole right matrix, which costs a fifth of the time at 128 rows.
  const std::size_t ranks = setting_.ranks;
  band_rows_ = !setting_.small_tiles ? rows : rows / ranks < 1024 ? 128 : 256;
  band_rows_ = std::min(band_rows_, rows);
  bands_ = rows == 0 || matmul.columns == 0 ? 0 : (rows + band_rows_ - 1) / band_rows_;
  if (bands_ != 0) tile_ = tile_for(band_rows_);
  cursor_ = {};
}

Product::TileShape Product::tile_for(std::size_t rows) const {
  // With few rows, most time goes on widening the right matrix, which should then stay in cache.
  if (type_ != DataType::float32 && rows < 128) {
    return matmul_.right_is_transposed ? TileShape{rows, 2048, 64} : TileShape{rows, 64, 2048};
  }
  // About 2 ms on each core, which is what a slow link's buffers hold.
  if (setting_.small_tiles) return {rows, 1024, std::size_t{512} * threads_};
  // As quick as one whole product, which oneDNN cuts along the inner size too. Other threads that
  // want the communicator wait for a tile, so it takes only some 50 ms.
  return type_ == DataType::float32 ? TileShape{2048, 768, std::size_t{2048} * threads_}
                                    : TileShape{1024, 1024, 1024};
}

bool Product::advance(std::size_t band, const std::byte* left) {
  const std::size_t first = band * band_rows_;
  const std::size_t rows = std::min(band_rows_, rows_ - first);
  multiply(left + cursor_.rows * matmul_.inner * size_of(type_),
           {first + cursor_.rows, cursor_.inner, cursor_.columns},
           {std::min(tile_.rows, rows - cursor_.rows),
            std::min(tile_.inner, matmul_.inner - cursor_.inner),
            std::min(tile_.columns, matmul_.columns - cursor_.columns)});
  const auto wraps = [](std::size_t& position, std::size_t step, std::size_t end) {
    position = end - position <= step ? 0 : position + step;
    return position == 0;
  };
  return wraps(cursor_.inner, tile_.inner, matmul_.inner) &&
         wraps(cursor_.columns, tile_.columns, matmul_.columns) &&
         wraps(cursor_.rows, tile_.rows, rows);
}

// `left` is the first row of the tile.
void Product::multiply(const std::byte* left, TileShape at, TileShape size) {
  const RowKernels& convert = setting_.kernels.rows[static_cast<int>(type_)];
  const std::size_t element = size_of(type_);
  const std::size_t columns = matmul_.columns;
  std::byte* const stored = out_ + (at.rows * columns + at.columns) * element;
  const bool is_wide = type_ == DataType::float32;
  const OneDnn::MatrixView<float> out =
      is_wide
          ? OneDnn::MatrixView<float>{reinterpret_cast<float*>(stored), columns}
          : OneDnn::MatrixView<float>{wide_out_.reserve(size.rows * size.columns), size.columns};

  const bool has_bias = matmul_.bias.count != 0;
  for (std::size_t row = 0; at.inner == 0 && row < size.rows; ++row) {
    float* const to = out.data + row * out.stride;
    if (has_bias) {
      const auto* bias = static_cast<const std::byte*>(matmul_.bias.data);
      convert.widen(bias + at.columns * element, to, size.columns);
    } else if (size.inner == 0) {
      std::fill_n(to, size.columns, 0.0F);
    }
  }
  if (size.inner != 0) {
    const auto* right = static_cast<const std::byte*>(matmul_.right.data);
    OneDnn::get("matmul").multiply(
        {size.rows, size.inner, size.columns,
         as_floats(left, matmul_.inner, 0, at.inner, size.rows, size.inner, wide_left_),
         matmul_.right_is_transposed ? as_floats(right, matmul_.inner, at.columns, at.inner,
                                                 size.columns, size.inner, wide_right_)
                                     : as_floats(right, columns, at.inner, at.columns, size.inner,
                                                 size.columns, wide_right_),
         matmul_.right_is_transposed, out, has_bias || at.inner != 0},
        threads_);
  }
  if (is_wide || at.inner + size.inner < matmul_.inner) return;
  for (std::size_t row = 0; row < size.rows; ++row) {
    convert.narrow(out.data + row * out.stride, stored + row * columns * element, size.columns);
  }
}

Product::Floats Product::as_floats(const std::byte* matrix, std::size_t stride, std::size_t row,
                                   std::size_t column, std::size_t rows, std::size_t columns,
                                   Workspace<float>& space) const {
  const std::size_t element = size_of(type_);
  const std::byte* const first = matrix + (row * stride + column) * element;
  if (type_ == DataType::float32) return {reinterpret_cast<const float*>(first), stride};
  // One line more, so that the rows do not all fall into the same sets of the cache.
  const std::size_t padded = columns + 16;
  float* const wide = space.reserve(rows * padded);
  for (std::size_t i = 0; i < rows; ++i) {
    setting_.kernels.rows[static_cast<int>(type_)].widen(first + i * stride * element,
                                                         wide + i * padded, columns);
  }
  return {wide, padded};
}

}  // namespace shoal::detail
