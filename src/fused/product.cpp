#include "fused/product.hpp"

#include <algorithm>
#include <cstring>

#include "base/float_mode.hpp"

namespace shoal::detail {

void Product::start(const Matmul& matmul, std::size_t rows, std::byte* out, DataType out_type,
                    int thread_limit) {
  // Waking other threads would take longer than fewer multiplications than this.
  constexpr double min_shared_work = 1 << 18;
  const double work = static_cast<double>(rows) * static_cast<double>(matmul.right.count);
  threads_ = work < min_shared_work ? 1 : std::min(thread_limit, setting_.cores);
  matmul_ = matmul;
  rows_ = rows;
  out_ = {out, matmul.columns, out_type};
  // Nothing overlaps the first or last band of each rank's part, so there should be several. But
  // each reads the whole right matrix, which costs a fifth of the time at 128 rows.
  const std::size_t ranks = setting_.ranks;
  band_rows_ = !setting_.small_tiles ? rows : rows / ranks < 1024 ? 128 : 256;
  band_rows_ = std::min(band_rows_, rows);
  bands_ = rows == 0 || matmul.columns == 0 ? 0 : (rows + band_rows_ - 1) / band_rows_;
  cursor_ = {};
  if (bands_ == 0) return;
  in_default_float_mode([&] {
    method_ = multiplier_.method_for(matmul, band_rows_);
    epilogue_.start(matmul, out_);
  });
  tile_ = tile_for(band_rows_);
}

// Between hosts a tile takes about 2 ms on each core, which is what a slow link's buffers hold. In
// one host it is as quick as one whole product. But other threads that want the communicator wait
// for it, so it takes only some 50 ms.
Product::TileShape Product::tile_for(std::size_t rows) const {
  const std::size_t threads = threads_;
  const bool is_transposed = matmul_.right_is_transposed;
  if (method_ == GemmMethod::thin) {
    // The floats that are read many times, the left matrix or the sums, stay in a core's cache.
    const std::size_t cached = std::min<std::size_t>(32768 / rows / 64 * 64, 8192);
    const std::size_t streamed = setting_.small_tiles ? 1024 : 8192;
    return is_transposed ? TileShape{rows, cached, streamed * threads}
                         : TileShape{rows, streamed, cached * threads};
  }
  if (method_ == GemmMethod::float32) {
    const bool widens = matmul_.right.type != DataType::float32;
    // With few rows, much time goes on widening the right matrix, which should then stay in cache.
    if (widens && rows < 128) {
      return is_transposed ? TileShape{rows, 2048, 64 * threads}
                           : TileShape{rows, 64, 2048 * threads};
    }
    if (setting_.small_tiles) return {rows, 1024, 512 * threads};
    return widens ? TileShape{1024, 1024, 1024 * std::min<std::size_t>(threads, 8)}
                  : TileShape{2048, 768, 2048 * threads};
  }
  const std::size_t speedup = method_ == GemmMethod::half || library_.has_vnni() ? 4 : 1;
  if (setting_.small_tiles) return {rows, 1024, 512 * speedup * threads};
  // Whole rows where possible: they leave no gaps in a transposed right matrix, and no partial
  // sums.
  const std::size_t tile_rows = std::clamp<std::size_t>(rows, 256, 2048);
  const std::size_t inner = std::clamp<std::size_t>(matmul_.inner, 2048, 16384);
  // An int8 right matrix is first converted to 16 bits, and that copy should stay in cache.
  const bool converts = method_ == GemmMethod::half && matmul_.right.type == DataType::int8;
  const std::size_t right_elements = converts ? 1 << 20 : (speedup << 31) / tile_rows;
  return {tile_rows, inner, right_elements / inner / 64 * 64 * threads};
}

bool Product::advance(std::size_t band, LeftRows left) {
  const std::size_t first = band * band_rows_;
  const std::size_t rows = std::min(band_rows_, rows_ - first);
  const OpenMpTeam team(library_.openmp(), threads_);
  in_default_float_mode([&] {
    multiply(left.from(cursor_.rows), {first + cursor_.rows, cursor_.inner, cursor_.columns},
             {std::min(tile_.rows, rows - cursor_.rows),
              std::min(tile_.inner, matmul_.inner - cursor_.inner),
              std::min(tile_.columns, matmul_.columns - cursor_.columns)},
             team);
  });
  const auto wraps = [](std::size_t& position, std::size_t step, std::size_t end) {
    position = end - position <= step ? 0 : position + step;
    return position == 0;
  };
  return wraps(cursor_.inner, tile_.inner, matmul_.inner) &&
         wraps(cursor_.columns, tile_.columns, matmul_.columns) &&
         wraps(cursor_.rows, tile_.rows, rows);
}

// `left` starts at the tile's first row.
void Product::multiply(LeftRows left, TileShape at, TileShape size, const OpenMpTeam& team) {
  const bool is_transposed = matmul_.right_is_transposed;
  Gemm gemm{.rows = size.rows,
            .inner = size.inner,
            .columns = size.columns,
            .left = left.matrix.from(0, at.inner),
            .right = {static_cast<const std::byte*>(matmul_.right.data),
                      is_transposed ? matmul_.inner : matmul_.columns, matmul_.right.type},
            .right_is_transposed = is_transposed,
            .out = out_.from(at.rows, at.columns),
            .accumulates = at.inner != 0};
  if (size.inner != 0) gemm.right = gemm.right_from(at.inner, at.columns);
  const bool has_whole_sums = size.inner == matmul_.inner && size.inner != 0;
  if (method_ == GemmMethod::half && has_whole_sums && epilogue_.only_rounds() &&
      multiplier_.try_multiply_and_round(gemm, team)) {
    return;
  }
  const bool sums_in_output = matmul_.right.type == DataType::float32;
  if (method_ == GemmMethod::half) {
    // oneDNN's quickest kernels take only matrices with no gaps.
    gemm.out = {sums_.reserve(size.rows * size.columns * sizeof(float)), size.columns};
  } else if (!sums_in_output) {
    const bool is_integer = matmul_.left.type == DataType::int8;
    gemm.out = padded_matrix(sums_, size.rows, size.columns,
                             is_integer ? DataType::int32 : DataType::float32);
  }
  multiplier_.multiply(method_, gemm, team);
  if (at.inner + size.inner < matmul_.inner || (sums_in_output && epilogue_.only_rounds())) return;
  finish(left, at, gemm, team);
}

void Product::finish(LeftRows left, TileShape at, const Gemm& gemm, const OpenMpTeam& team) {
  left_sums_.resize(gemm.rows);
  // The tiles of further columns follow, with the same rows.
  if (epilogue_.needs_left_sums() && at.columns == 0) {
    team.for_each_row(gemm.rows, matmul_.inner, [&](std::size_t row) {
      left_sums_[row] = epilogue_.sum_of(left.matrix.from(row).data);
    });
  }
  team.for_each_row(gemm.rows, gemm.columns, [&](std::size_t row) {
    float scale = 1;
    if (left.scales != nullptr) std::memcpy(&scale, left.from(row).scales, sizeof(scale));
    epilogue_.finish(
        {at.rows + row, at.columns, gemm.columns, gemm.out.from(row).data, scale, left_sums_[row]});
  });
}

}  // namespace shoal::detail
