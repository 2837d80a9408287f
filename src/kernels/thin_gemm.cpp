// Highway compiles this file once for each instruction set in targets.hpp.
#include "kernels/thin_gemm.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/thin_gemm.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernels/floats-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::HWY_NAMESPACE {
namespace {

using Reals = hn::ScalableTag<float>;
using Vector = hn::Vec<Reals>;
constexpr std::size_t lanes = hn::MaxLanes(Reals());
// The elements of the right matrix that are widened at once.
constexpr std::size_t step = 2 * lanes;
static_assert(thin_gemm_padding % step == 0);
constexpr std::size_t max_block_rows = 4;

template <class Format>
struct HalfElements {
  static constexpr std::size_t size = 2;
  static constexpr bool splits_even_from_odd = Format::splits_even_from_odd;

  static HWY_INLINE Pair<Vector> load(const std::byte* from) {
    if constexpr (splits_even_from_odd) {
      const hn::ScalableTag<std::uint8_t> bytes;
      return Format::widen(hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(from)));
    } else {
      return Format::widen_at(from);
    }
  }
};

struct Int8Elements {
  static constexpr std::size_t size = 1;
  static constexpr bool splits_even_from_odd = false;

  static HWY_INLINE Vector load_vector(const std::byte* from) {
    const auto codes =
        hn::LoadU(hn::Rebind<std::int8_t, Reals>(), reinterpret_cast<const std::int8_t*>(from));
    return hn::ConvertTo(Reals(), hn::PromoteTo(hn::RebindToSigned<Reals>(), codes));
  }
  static HWY_INLINE Pair<Vector> load(const std::byte* from) {
    return {load_vector(from), load_vector(from + lanes)};
  }
};

// In each step, moves the even elements to the first vector and the odd ones to the second.
void split_row(float* row, std::size_t count) {
  for (std::size_t at = 0; at < count; at += step) {
    const Vector first = hn::LoadU(Reals(), row + at);
    const Vector second = hn::LoadU(Reals(), row + at + lanes);
    hn::StoreU(hn::ConcatEven(Reals(), second, first), Reals(), row + at);
    hn::StoreU(hn::ConcatOdd(Reals(), second, first), Reals(), row + at + lanes);
  }
}

void join_row(float* row, std::size_t count) {
  for (std::size_t at = 0; at < count; at += step) {
    hn::StoreInterleaved2(hn::LoadU(Reals(), row + at), hn::LoadU(Reals(), row + at + lanes),
                          Reals(), row + at);
  }
}

template <class Elements>
void arrange(float* row, std::size_t count) {
  std::fill(row + count, row + hwy::RoundUpTo(count, step), 0.0F);
  if constexpr (Elements::splits_even_from_odd) split_row(row, count);
}

// The last elements of some rows of the right matrix, each filled up to a step with zeros.
template <class Elements, std::size_t rows>
struct Tails {
  static constexpr std::size_t stride = step * Elements::size;

  Tails(const std::byte* from, std::size_t from_stride, std::size_t used_rows, std::size_t count) {
    for (std::size_t row = 0; row < used_rows; ++row) {
      std::memcpy(bytes + row * stride, from + row * from_stride, count * Elements::size);
    }
  }

  alignas(float) std::byte bytes[rows * stride]{};
};

// Adds one step of the dot products of `rows` rows with `columns` columns.
template <class Elements, std::size_t rows, std::size_t columns>
HWY_INLINE void add_dots(const float* left, std::size_t left_stride,
                         const std::byte* const (&right)[columns], std::size_t offset,
                         Vector (&sums)[rows][columns]) {
#pragma GCC unroll 2
  for (std::size_t half = 0; half < 2; ++half) {
    Vector weights[columns];
#pragma GCC unroll 4
    for (std::size_t column = 0; column < columns; ++column) {
      const Pair<Vector> both = Elements::load(right[column] + offset);
      weights[column] = half == 0 ? both.first : both.second;
    }
#pragma GCC unroll 4
    for (std::size_t row = 0; row < rows; ++row) {
      const Vector values = hn::LoadU(Reals(), left + row * left_stride + half * lanes);
#pragma GCC unroll 4
      for (std::size_t column = 0; column < columns; ++column) {
        sums[row][column] = hn::MulAdd(values, weights[column], sums[row][column]);
      }
    }
  }
}

// `gemm` has at most `columns` columns. The last is repeated in place of those that it lacks.
template <class Elements, std::size_t rows, std::size_t columns>
HWY_NOINLINE void dot_block(const ThinGemm& gemm) {
  const std::size_t right_stride = gemm.right_stride * Elements::size;
  const std::byte* right[columns];
  Vector sums[rows][columns];
#pragma GCC unroll 4
  for (std::size_t column = 0; column < columns; ++column) {
    right[column] = gemm.right + std::min(column, gemm.columns - 1) * right_stride;
#pragma GCC unroll 4
    for (std::size_t row = 0; row < rows; ++row) sums[row][column] = hn::Zero(Reals());
  }
  const std::size_t whole = gemm.inner - gemm.inner % step;
  // First, so that the sums need not stay in registers across its copies.
  if (whole != gemm.inner) {
    const Tails<Elements, columns> tails(gemm.right + whole * Elements::size, right_stride,
                                         gemm.columns, gemm.inner - whole);
    const std::byte* ends[columns];
    for (std::size_t i = 0; i < columns; ++i) ends[i] = tails.bytes + i * tails.stride;
    add_dots<Elements>(gemm.left + whole, gemm.left_stride, ends, 0, sums);
  }
  for (std::size_t at = 0; at < whole; at += step) {
    add_dots<Elements>(gemm.left + at, gemm.left_stride, right, at * Elements::size, sums);
  }
#pragma GCC unroll 4
  for (std::size_t row = 0; row < rows; ++row) {
#pragma GCC unroll 4
    for (std::size_t column = 0; column < columns; ++column) {
      const float sum = hn::GetLane(hn::SumOfLanes(Reals(), sums[row][column]));
      if (column < gemm.columns) gemm.sums[row * gemm.sums_stride + column] += sum;
    }
  }
}

// Up to `count` columns of a product whose right matrix is transposed.
template <class Elements>
ThinGemm some_columns(ThinGemm gemm, std::size_t first, std::size_t count) {
  gemm.columns = std::min(count, gemm.columns - first);
  gemm.right += first * gemm.right_stride * Elements::size;
  gemm.sums += first;
  return gemm;
}

using Block = void (*)(const ThinGemm&);

// Runs `part` a few rows at a time. `blocks[i]` takes i + 1 rows.
void by_rows(ThinGemm part, const Block (&blocks)[max_block_rows]) {
  while (true) {
    const std::size_t rows = std::min(part.rows, max_block_rows);
    blocks[rows - 1](part);
    if ((part.rows -= rows) == 0) return;
    part.left += rows * part.left_stride;
    part.sums += rows * part.sums_stride;
  }
}

// Goes along a panel of columns, while its few rows of the left matrix stay in the nearest cache.
template <class Elements, std::size_t rows>
void dot_panel(const ThinGemm& panel) {
  // The most that fit in 16 registers.
  constexpr std::size_t width = rows == 1 ? 4 : rows == 2 ? 3 : 2;
  for (std::size_t column = 0; column < panel.columns; column += width) {
    dot_block<Elements, rows, width>(some_columns<Elements>(panel, column, width));
  }
}

// A panel comes from memory for the first rows, and from the cache for the others.
template <class Elements>
void multiply_transposed(const ThinGemm& gemm) {
  constexpr std::size_t width = 12;
  static constexpr Block blocks[] = {dot_panel<Elements, 1>, dot_panel<Elements, 2>,
                                     dot_panel<Elements, 3>, dot_panel<Elements, 4>};
  for (std::size_t column = 0; column < gemm.columns && gemm.rows != 0; column += width) {
    by_rows(some_columns<Elements>(gemm, column, width), blocks);
  }
}

// More rows of a matrix whose stride is a power of two would evict each other from the cache.
constexpr std::size_t strip_depth = 8;

// Adds each row of a strip of the right matrix, times an element of the left, to one step of sums.
template <class Elements, std::size_t rows>
HWY_INLINE void add_multiples(const ThinGemm& gemm, const std::byte* right,
                              std::size_t right_stride, float* to) {
  Pair<Vector> sums[rows];
#pragma GCC unroll 4
  for (std::size_t row = 0; row < rows; ++row) {
    const float* const from = to + row * gemm.sums_stride;
    sums[row] = {hn::LoadU(Reals(), from), hn::LoadU(Reals(), from + lanes)};
  }
  for (std::size_t i = 0; i < gemm.inner; ++i) {
    const Pair<Vector> weights = Elements::load(right + i * right_stride);
#pragma GCC unroll 4
    for (std::size_t row = 0; row < rows; ++row) {
      const Vector value = hn::Set(Reals(), gemm.left[row * gemm.left_stride + i]);
      sums[row] = {hn::MulAdd(value, weights.first, sums[row].first),
                   hn::MulAdd(value, weights.second, sums[row].second)};
    }
  }
#pragma GCC unroll 4
  for (std::size_t row = 0; row < rows; ++row) {
    hn::StoreU(sums[row].first, Reals(), to + row * gemm.sums_stride);
    hn::StoreU(sums[row].second, Reals(), to + row * gemm.sums_stride + lanes);
  }
}

// `strip` has at most `strip_depth` rows of the right matrix.
template <class Elements, std::size_t rows>
HWY_NOINLINE void strip_block(const ThinGemm& strip) {
  const ThinGemm gemm = strip;  // A copy, which no store of a vector can alias.
  const std::size_t right_stride = gemm.right_stride * Elements::size;
  const std::size_t whole = gemm.columns - gemm.columns % step;
  for (std::size_t at = 0; at < whole; at += step) {
    add_multiples<Elements, rows>(gemm, gemm.right + at * Elements::size, right_stride,
                                  gemm.sums + at);
  }
  if (whole == gemm.columns) return;
  const Tails<Elements, strip_depth> tails(gemm.right + whole * Elements::size, right_stride,
                                           gemm.inner, gemm.columns - whole);
  add_multiples<Elements, rows>(gemm, tails.bytes, tails.stride, gemm.sums + whole);
}

// Reads the right matrix along its rows, a strip of them at a time, as prefetchers expect.
template <class Elements>
void multiply(const ThinGemm& gemm) {
  static constexpr Block blocks[] = {strip_block<Elements, 1>, strip_block<Elements, 2>,
                                     strip_block<Elements, 3>, strip_block<Elements, 4>};
  const auto reorder_sums = [&](void (*reorder)(float*, std::size_t)) {
    for (std::size_t row = 0; Elements::splits_even_from_odd && row < gemm.rows; ++row) {
      reorder(gemm.sums + row * gemm.sums_stride, gemm.columns);
    }
  };
  reorder_sums(split_row);
  for (std::size_t first = 0; first < gemm.inner && gemm.rows != 0; first += strip_depth) {
    ThinGemm strip = gemm;
    strip.inner = std::min(strip_depth, gemm.inner - first);
    strip.left += first;
    strip.right += first * gemm.right_stride * Elements::size;
    by_rows(strip, blocks);
  }
  reorder_sums(join_row);
}

template <class Elements>
constexpr ThinGemmKernels kernels_of{multiply<Elements>, multiply_transposed<Elements>,
                                     arrange<Elements>};

const ThinGemmKernels& target_thin_gemm_kernels(DataType right) {
  return right == DataType::bfloat16  ? kernels_of<HalfElements<BFloat16Format>>
         : right == DataType::float16 ? kernels_of<HalfElements<Float16Format>>
                                      : kernels_of<Int8Elements>;
}

}  // namespace
}  // namespace shoal::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail {

HWY_EXPORT(target_thin_gemm_kernels);

const ThinGemmKernels& best_thin_gemm_kernels(DataType right) {
  return HWY_DYNAMIC_DISPATCH(target_thin_gemm_kernels)(right);
}

}  // namespace shoal::detail
#endif
