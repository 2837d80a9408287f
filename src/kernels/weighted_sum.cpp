// Highway compiles this file once for each instruction set in targets.hpp.
#include "kernels/weighted_sum.hpp"

#include <array>
#include <cstring>

#include "base/float_mode.hpp"
#include "kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/weighted_sum.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernels/rows-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::HWY_NAMESPACE {
namespace {

// Two vectors of float32, in the order in which `Format` widens its elements.
template <class Format>
struct FloatPair {
  using Value = Pair<hn::Vec<Floats>>;
  static constexpr std::size_t count = 2 * float_lanes;
  static constexpr std::size_t element = sizeof(typename Format::Bits);
  static constexpr bool is_split = requires { requires Format::splits_even_from_odd; };

  static constexpr std::size_t width(bool is_wide) { return is_wide ? sizeof(float) : element; }

  static HWY_INLINE Value open(const std::byte* from, bool is_wide) {
    if constexpr (element != sizeof(float)) {
      if (!is_wide) return Format::widen(load(from));
    }
    const auto low = as<float>(load(from));
    const auto high = as<float>(load(from + vector_bytes));
    if constexpr (is_split) {
      return {hn::ConcatEven(Floats(), high, low), hn::ConcatOdd(Floats(), high, low)};
    } else {
      return {low, high};
    }
  }

  static HWY_INLINE void close(Value sum, std::byte* to, bool is_wide) {
    sum = {Float32Format::narrow(sum.first), Float32Format::narrow(sum.second)};
    if constexpr (element != sizeof(float)) {
      if (!is_wide) return store(Format::narrow(sum), to);
    }
    if constexpr (is_split) {
      hn::StoreInterleaved2(sum.first, sum.second, Floats(), reinterpret_cast<float*>(to));
    } else {
      store(sum.first, to);
      store(sum.second, to + vector_bytes);
    }
  }
};

// Rows are short and lie anywhere, so the processor would find each one's next page too late.
HWY_INLINE void prefetch_ahead(const std::byte* at, std::size_t bytes) {
  for (std::size_t line = 0; line < bytes; line += line_bytes) __builtin_prefetch(at + 1024 + line);
}

template <class Format>
HWY_NOINLINE void add_rows(const WeightedSum& job) {
  using P = FloatPair<Format>;
  // Adding to -0 changes nothing, not even a zero's sign.
  const auto zero = hn::Set(Floats(), job.rows.empty() ? 0.0F : -0.0F);
  const std::size_t out_width = P::width(job.is_wide);
  std::size_t at = 0;
  constexpr std::size_t pairs = 4;
  constexpr std::size_t step = pairs * P::count;
  for (; job.count - at >= step; at += step) {
    typename P::Value sums[pairs];
    for (auto& sum : sums) sum = {zero, zero};
    const auto add = [&](const WeightedRow& row, auto is_wide) HWY_ATTR {
      const auto weight = splat(sums[0], row.weight);
      constexpr std::size_t width = P::width(is_wide);
      const std::byte* const from = row.data + at * width;
      prefetch_ahead(from, step * width);
      HWY_UNROLL(4)
      for (std::size_t i = 0; i < pairs; ++i) {
        sums[i] = sums[i] + weight * P::open(from + i * P::count * width, is_wide);
      }
    };
    for (const WeightedRow& row : job.rows) {
      row.is_wide ? add(row, std::true_type()) : add(row, std::false_type());
    }
    HWY_UNROLL(4)
    for (std::size_t i = 0; i < pairs; ++i) {
      P::close(sums[i], job.destination + (at + i * P::count) * out_width, job.is_wide);
    }
    prefetch_ahead(job.destination + at * out_width, step * out_width);
  }
  for (; at < job.count; at += P::count) {
    const std::size_t count = std::min(P::count, job.count - at);
    alignas(float) std::array<std::byte, 2 * vector_bytes> rest{};
    typename P::Value sum{zero, zero};
    for (const WeightedRow& row : job.rows) {
      const std::size_t width = P::width(row.is_wide);
      std::memcpy(rest.data(), row.data + at * width, count * width);
      sum = sum + splat(sum, row.weight) * P::open(rest.data(), row.is_wide);
    }
    P::close(sum, rest.data(), job.is_wide);
    std::memcpy(job.destination + at * out_width, rest.data(), count * out_width);
  }
}

template <class Format>
void weighted_sum(const WeightedSum& job) {
  const DefaultFloatMode mode;
  add_rows<Format>(job);
}

WeightedSumKernel weighted_sum_of(DataType type) {
  if (type == DataType::float16) return weighted_sum<Float16Format>;
  return type == DataType::bfloat16 ? weighted_sum<BFloat16Format> : weighted_sum<Float32Format>;
}

}  // namespace
}  // namespace shoal::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail {

HWY_EXPORT(weighted_sum_of);

WeightedSumKernel best_weighted_sum(DataType type) {
  return HWY_DYNAMIC_DISPATCH(weighted_sum_of)(type);
}

}  // namespace shoal::detail
#endif
