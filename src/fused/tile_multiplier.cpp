#include "fused/tile_multiplier.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "kernels/thin_gemm.hpp"

namespace shoal::detail {
namespace {

// Up to these many rows, copying the right matrix into oneDNN's layout costs more than it gains.
constexpr std::size_t max_thin_rows = 24;
constexpr std::size_t max_thin_rows_beside_halves = 8;
constexpr std::size_t max_thin_rows_beside_int8 = 4;
// A float32 holds every integer up to this, and so every sum of this many products of two bytes.
constexpr std::int32_t max_exact_float = 1 << 24;
constexpr std::size_t max_exact_terms = max_exact_float / (256 * 128);

// oneDNN's quickest kernels take only matrices with no gaps.
OutputMatrix dense_matrix(Workspace<std::byte>& space, std::size_t rows, std::size_t columns,
                          DataType type) {
  return {space.reserve(rows * columns * size_of(type)), columns, type};
}

void clear(const Gemm& gemm, std::size_t columns) {
  for (std::size_t row = 0; row < gemm.rows; ++row) {
    std::memset(gemm.out.from(row).data, 0, columns * size_of(gemm.out.type));
  }
}

// Whether all int32 results are below the size from which a float32 would have rounded them.
bool fits_in_floats(const Gemm& gemm, const OpenMpTeam& team) {
  std::atomic<bool> fits = true;
  team.for_each_row(gemm.rows, gemm.columns, [&](std::size_t row) {
    const auto* const sums = gemm.out.row<std::int32_t>(row);
    std::int32_t all_bits = 0;
    for (std::size_t i = 0; i < gemm.columns; ++i) all_bits |= std::abs(sums[i]);
    if (all_bits >= max_exact_float) fits = false;
  });
  return fits;
}

}  // namespace

OutputMatrix padded_matrix(Workspace<std::byte>& space, std::size_t rows, std::size_t columns,
                           DataType type) {
  // One line more, so that the rows do not all fall into the same sets of the cache.
  const std::size_t stride =
      (columns + thin_gemm_padding - 1) / thin_gemm_padding * thin_gemm_padding + 16;
  return {space.reserve(rows * stride * size_of(type)), stride, type};
}

GemmMethod TileMultiplier::method_for(const Matmul& matmul, std::size_t rows) const {
  if (matmul.right.type == DataType::float32) return GemmMethod::float32;
  const bool has_primitives = MatmulPrimitives::exist_for(library_, matmul.left.type);
  if (matmul.left.type == DataType::int8) {
    // A transposed matrix is close to oneDNN's layout already.
    if (rows <= max_thin_rows_beside_int8 && !matmul.right_is_transposed) return GemmMethod::thin;
    return has_primitives ? GemmMethod::int8 : GemmMethod::float32;
  }
  if (rows <= (has_primitives ? max_thin_rows_beside_halves : max_thin_rows)) {
    return GemmMethod::thin;
  }
  return has_primitives ? GemmMethod::half : GemmMethod::float32;
}

void TileMultiplier::multiply(GemmMethod method, const Gemm& gemm, const OpenMpTeam& team) {
  if (gemm.inner == 0) return clear(gemm, gemm.columns);
  // oneDNN may have a primitive for a type and still none for this shape.
  if (method == GemmMethod::half && try_multiply_halves(gemm, team)) return;
  if (method == GemmMethod::int8 && try_multiply_int8(gemm, team)) return;
  if (gemm.left.type == DataType::int8) return multiply_int8_in_parts(method, gemm, team);
  method == GemmMethod::thin ? multiply_thin(gemm, team) : multiply_floats(gemm, team);
}

void TileMultiplier::multiply_floats(Gemm gemm, const OpenMpTeam& team) {
  gemm.left = as_floats(gemm.left, gemm.rows, gemm.inner, left_, team);
  gemm.right =
      as_floats(gemm.right, gemm.stored_right_rows(), gemm.stored_right_columns(), right_, team);
  if (!primitives_.try_multiply(gemm, team)) library_.sgemm(gemm);
}

void TileMultiplier::multiply_thin(const Gemm& gemm, const OpenMpTeam& team) {
  const ThinGemmKernels& thin = best_thin_gemm_kernels(gemm.right.type);
  const OutputMatrix left = padded_matrix(left_, gemm.rows, gemm.inner, DataType::float32);
  for (std::size_t row = 0; row < gemm.rows; ++row) {
    widen(gemm.left.from(row).data, gemm.left.type, left.row<float>(row), gemm.inner);
    if (gemm.right_is_transposed) thin.arrange(left.row<float>(row), gemm.inner);
  }
  if (!gemm.accumulates) clear(gemm, gemm.out.stride);
  const auto kernel = gemm.right_is_transposed ? thin.multiply_transposed : thin.multiply;
  team.share(gemm.columns, thin_gemm_padding, [&](std::size_t first, std::size_t end) {
    kernel({gemm.rows, gemm.inner, end - first, left.row<float>(0), left.stride,
            gemm.right_from(0, first).data, gemm.right.stride, gemm.out.row<float>(0) + first,
            gemm.out.stride});
  });
}

bool TileMultiplier::try_multiply_halves(Gemm gemm, const OpenMpTeam& team) {
  if (gemm.right.type == DataType::int8) {
    // Both 16-bit types hold every int8 value.
    const std::size_t rows = gemm.stored_right_rows();
    const std::size_t columns = gemm.stored_right_columns();
    const OutputMatrix halves = dense_matrix(right_, rows, columns, gemm.left.type);
    const auto narrow = kernels_.rows[static_cast<int>(halves.type)].narrow;
    team.for_each_row(rows, columns, [&](std::size_t row) {
      std::array<float, 1024> wide;
      for (std::size_t at = 0; at < columns; at += wide.size()) {
        const std::size_t count = std::min(wide.size(), columns - at);
        widen(gemm.right.from(row, at).data, DataType::int8, wide.data(), count);
        narrow(wide.data(), halves.from(row, at).data, count);
      }
    });
    gemm.right = halves;
  }
  return primitives_.try_multiply(gemm, team);
}

// The processor multiplies unsigned bytes by signed ones, and oneDNN's correction for a signed left
// matrix is not always exact. So we write that as the difference of two unsigned ones, which are
// multiplied as one matrix. With VNNI they are `left + 128` and a single row of 128. Without it,
// each two products must add up within 16 bits. They do for the matrix's positive and negative
// parts, which are at most 128.
bool TileMultiplier::try_multiply_int8(const Gemm& gemm, const OpenMpTeam& team) {
  const bool shifts = library_.has_vnni();
  const std::size_t rows = gemm.rows, inner = gemm.inner, columns = gemm.columns;
  Gemm stacked = gemm;
  stacked.rows = shifts ? rows + 1 : 2 * rows;
  const auto subtrahend_of = [&](std::size_t row) { return shifts ? rows : rows + row; };
  const OutputMatrix parts = dense_matrix(left_, stacked.rows, inner, DataType::uint8);
  if (shifts) std::memset(parts.from(rows).data, 128, inner);
  team.for_each_row(rows, inner, [&, count = inner](std::size_t row) {
    const auto* from = gemm.left.row<const std::int8_t>(row);
    const auto fill = [from, count](std::uint8_t* to, auto part_of) {
      std::transform(from, from + count, to, part_of);
    };
    auto* const minuend = parts.row<std::uint8_t>(row);
    if (shifts) return fill(minuend, [](int value) { return value + 128; });
    fill(minuend, [](int value) { return std::max(value, 0); });
    fill(parts.row<std::uint8_t>(rows + row), [](int value) { return std::max(-value, 0); });
  });
  stacked.left = parts;
  stacked.out = dense_matrix(partial_sums_, stacked.rows, columns, DataType::int32);
  stacked.accumulates = false;
  if (!primitives_.try_multiply(stacked, team)) return false;
  // oneDNN sums in int32, but may convert each result to float32 and back.
  if (inner > max_exact_terms && !fits_in_floats(stacked, team)) return false;
  team.for_each_row(rows, columns, [&](std::size_t row) {
    const auto* minuend = stacked.out.row<std::int32_t>(row);
    const auto* subtrahend = stacked.out.row<std::int32_t>(subtrahend_of(row));
    auto* const sums = gemm.out.row<std::int32_t>(row);
    if (!gemm.accumulates) std::fill_n(sums, columns, 0);
    for (std::size_t i = 0; i < columns; ++i) sums[i] += minuend[i] - subtrahend[i];
  });
  return true;
}

// Each part is so short that its sums are exact even in float32.
void TileMultiplier::multiply_int8_in_parts(GemmMethod method, const Gemm& gemm,
                                            const OpenMpTeam& team) {
  if (!gemm.accumulates) clear(gemm, gemm.columns);
  for (std::size_t first = 0; first < gemm.inner; first += max_exact_terms) {
    Gemm part = gemm;
    part.inner = std::min(max_exact_terms, gemm.inner - first);
    part.left = gemm.left.from(0, first);
    part.right = gemm.right_from(first, 0);
    part.accumulates = true;
    if (method == GemmMethod::int8 && try_multiply_int8(part, team)) continue;
    part.out = padded_matrix(partial_sums_, gemm.rows, gemm.columns, DataType::float32);
    part.accumulates = false;
    method == GemmMethod::thin ? multiply_thin(part, team) : multiply_floats(part, team);
    team.for_each_row(gemm.rows, gemm.columns, [&](std::size_t row) {
      const float* const terms = part.out.row<float>(row);
      auto* const sums = gemm.out.row<std::int32_t>(row);
      for (std::size_t i = 0; i < gemm.columns; ++i) sums[i] += static_cast<std::int32_t>(terms[i]);
    });
  }
}

void TileMultiplier::widen(const std::byte* from, DataType type, float* to,
                           std::size_t count) const {
  if (type != DataType::int8) return kernels_.rows[static_cast<int>(type)].widen(from, to, count);
  std::copy_n(reinterpret_cast<const std::int8_t*>(from), count, to);
}

InputMatrix TileMultiplier::as_floats(InputMatrix matrix, std::size_t rows, std::size_t columns,
                                      Workspace<std::byte>& space, const OpenMpTeam& team) const {
  if (matrix.type == DataType::float32) return matrix;
  const OutputMatrix wide = padded_matrix(space, rows, columns, DataType::float32);
  team.for_each_row(rows, columns, [&](std::size_t row) {
    widen(matrix.from(row).data, matrix.type, wide.row<float>(row), columns);
  });
  return wide;
}

}  // namespace shoal::detail
