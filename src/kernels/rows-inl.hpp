// Rows of floats in float32, for the fused operators.
#if defined(SHOAL_KERNELS_ROWS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_KERNELS_ROWS_INL
#undef SHOAL_KERNELS_ROWS_INL
#else
#define SHOAL_KERNELS_ROWS_INL
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>

#include "kernels/loops-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::HWY_NAMESPACE {

using Floats = hn::ScalableTag<float>;
inline constexpr std::size_t float_lanes = hn::MaxLanes(Floats());

// `convert` turns one vector of stored elements into floats, or back. The tail goes through copies.
template <std::size_t from_size, std::size_t to_size, class Convert>
HWY_INLINE void convert_row(const void* from, void* to, std::size_t count, Convert convert) {
  constexpr std::size_t step = vector_bytes / std::min(from_size, to_size);
  const auto* source = static_cast<const std::byte*>(from);
  auto* destination = static_cast<std::byte*>(to);
  for (; count >= step; count -= step, source += step * from_size, destination += step * to_size) {
    convert(source, destination);
  }
  if (count == 0) return;
  alignas(float) std::array<std::byte, step * from_size> rest{};
  alignas(float) std::array<std::byte, step * to_size> result;
  std::memcpy(rest.data(), source, count * from_size);
  convert(rest.data(), result.data());
  std::memcpy(destination, result.data(), count * to_size);
}

template <class Format>
struct Widen {
  HWY_INLINE void operator()(const std::byte* from, std::byte* to) const {
    const auto wide = Format::widen(load(from));
    if constexpr (sizeof(typename Format::Bits) == sizeof(float)) {
      store(wide, to);
    } else if constexpr (Format::splits_even_from_odd) {
      hn::StoreInterleaved2(wide.first, wide.second, Floats(), reinterpret_cast<float*>(to));
    } else {
      store(wide.first, to);
      store(wide.second, to + vector_bytes);
    }
  }
};

template <class Format>
struct Narrow {
  HWY_INLINE void operator()(const std::byte* from, std::byte* to) const {
    using Wide = Pair<hn::Vec<Floats>>;
    if constexpr (sizeof(typename Format::Bits) == sizeof(float)) {
      store(Format::narrow(as<float>(load(from))), to);
    } else if constexpr (Format::splits_even_from_odd) {
      Wide wide;
      hn::LoadInterleaved2(Floats(), reinterpret_cast<const float*>(from), wide.first, wide.second);
      // A NaN's payload could carry into its sign as it is rounded.
      store(Format::narrow(
                Wide{Float32Format::narrow(wide.first), Float32Format::narrow(wide.second)}),
            to);
    } else {
      store(Format::narrow(Wide{as<float>(load(from)), as<float>(load(from + vector_bytes))}), to);
    }
  }
};

template <class Format>
HWY_NOINLINE void widen_row(const std::byte* from, float* to, std::size_t count) {
  convert_row<sizeof(typename Format::Bits), sizeof(float)>(from, to, count, Widen<Format>());
}

template <class Format>
HWY_NOINLINE void narrow_row(const float* from, std::byte* to, std::size_t count) {
  convert_row<sizeof(float), sizeof(typename Format::Bits)>(from, to, count, Narrow<Format>());
}

// In 64 partial sums whatever the vectors' width, so that all processors agree on the bits.
inline float sum_of_squares(const float* row, std::size_t count) {
  constexpr std::size_t ways = 64;
  hn::Vec<Floats> totals[ways / float_lanes];
  for (auto& total : totals) total = hn::Zero(Floats());
  std::size_t at = 0;
  for (; count - at >= ways; at += ways) {
    for (std::size_t i = 0; i < std::size(totals); ++i) {
      const auto values = hn::LoadU(Floats(), row + at + i * float_lanes);
      totals[i] = totals[i] + values * values;
    }
  }
  std::array<float, ways> sums;
  for (std::size_t i = 0; i < std::size(totals); ++i) {
    hn::StoreU(totals[i], Floats(), &sums[i * float_lanes]);
  }
  for (std::size_t i = 0; at + i < count; ++i) sums[i] += row[at + i] * row[at + i];
  for (std::size_t half = ways / 2; half > 0; half /= 2) {
    for (std::size_t i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

HWY_NOINLINE inline void rms_norm_row(float* row, const float* weight, std::size_t count,
                                      float epsilon) {
  const float scale =
      1 / std::sqrt(sum_of_squares(row, count) / static_cast<float>(count) + epsilon);
  const auto scales = hn::Set(Floats(), scale);
  std::size_t at = 0;
  for (; count - at >= float_lanes; at += float_lanes) {
    const auto scaled = hn::LoadU(Floats(), row + at) * scales;
    hn::StoreU(scaled * hn::LoadU(Floats(), weight + at), Floats(), row + at);
  }
  for (; at < count; ++at) row[at] = row[at] * scale * weight[at];
}

}  // namespace shoal::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
