// The operators, on vectors of any width. Each has three steps: `open` turns a source's bytes into
// a working form, `combine` merges two of those, and `close` gives the bits to store.
#if defined(SHOAL_KERNELS_OPERATORS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_KERNELS_OPERATORS_INL
#undef SHOAL_KERNELS_OPERATORS_INL
#else
#define SHOAL_KERNELS_OPERATORS_INL
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/floats-inl.hpp"
#include "shoal/types.hpp"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::HWY_NAMESPACE {

// There is no 8-bit multiply, but a 16-bit one gives the right lower byte.
template <class V>
HWY_INLINE V multiply_bytes(V a, V b) {
  const auto x = as<std::uint16_t>(a);
  const auto y = as<std::uint16_t>(b);
  const auto lower = splat(x, 0xff);
  return as<std::uint8_t>(hn::OrAnd(hn::AndNot(lower, x) * hn::ShiftRight<8>(y), x * y, lower));
}

template <class T, Reduce op>
struct IntegerOperator {
  static constexpr std::size_t element_bytes = sizeof(T);

  template <class V>
  static HWY_INLINE auto open(V bytes) {
    return as<T>(bytes);
  }

  template <class V>
  static HWY_INLINE V combine(V a, V b) {
    if constexpr (op == Reduce::sum) return a + b;
    if constexpr (op == Reduce::prod && sizeof(T) == 1) return multiply_bytes(a, b);
    if constexpr (op == Reduce::prod && sizeof(T) > 1) return a * b;
    if constexpr (op == Reduce::min) return hn::Min(a, b);
    if constexpr (op == Reduce::max) return hn::Max(a, b);
    if constexpr (op == Reduce::bit_and) return a & b;
    if constexpr (op == Reduce::bit_or) return a | b;
    if constexpr (op == Reduce::bit_xor) return a ^ b;
  }

  template <class V>
  static HWY_INLINE V close(V v, int /*divisor*/) {
    return v;
  }
};

// Any byte but zero is true.
template <Reduce op>
struct BoolOperator : IntegerOperator<std::uint8_t, op> {
  template <class V>
  static HWY_INLINE V open(V bytes) {
    return hn::Min(bytes, splat(bytes, 1));
  }
};

// Sum and product.
template <class Format, Reduce op>
struct FloatArithmetic {
  static constexpr std::size_t element_bytes = sizeof(typename Format::Bits);

  template <class V>
  static HWY_INLINE auto open(V bytes) {
    return Format::widen(bytes);
  }

  template <class Byte>
  requires requires(const Byte* from) { Format::widen_at(from); }
  static HWY_INLINE auto open_at(const Byte* from) { return Format::widen_at(from); }

  template <class V>
  static HWY_INLINE V combine(V a, V b) {
    return op == Reduce::prod ? a * b : a + b;
  }

  template <class V>
  static HWY_INLINE auto close(V v, int /*divisor*/) {
    return Format::narrow(v);
  }
};

// The sum of 65,536 values that are scaled by `scale` cannot overflow. That is exact for bfloat16,
// and needless for float16. Wider floats would lose their smallest values, so they keep both sums.
template <class Format>
struct FloatAverage : FloatArithmetic<Format, Reduce::sum> {
  using Real = typename Format::Real;
  static constexpr Real scale = std::is_same_v<Format, Float16Format> ? 1 : 0x1p-16;
  static constexpr bool keeps_both = sizeof(typename Format::Bits) == sizeof(Real);
  // The inherited `open_at` does not scale.
  static_assert(scale == 1 || !requires(const std::byte* from) { Format::widen_at(from); });

  template <class V>
  static HWY_INLINE auto open(V bytes) {
    using Wide = decltype(Format::widen(bytes));
    const Wide v = Format::widen(bytes);
    if constexpr (keeps_both) {
      return Pair<Wide>{v, v * splat(v, scale)};
    } else {
      return scale == 1 ? v : v * splat(v, scale);
    }
  }

  template <class V>
  static HWY_INLINE auto close(V v, int divisor) {
    const auto real = static_cast<Real>(divisor);
    // Only a power of two has an exact reciprocal, which gives the same bits as a division, ten
    // times sooner.
    const bool multiplies = (divisor & (divisor - 1)) == 0;
    if constexpr (keeps_both) {
      const auto finite = hn::IsFinite(v.first);
      const auto sum = hn::IfThenElse(finite, v.first, v.second);
      const auto mean = multiplies ? sum * splat(sum, 1 / real) : sum / splat(sum, real);
      return Format::narrow(hn::IfThenElse(finite, mean, mean * splat(mean, 1 / scale)));
    } else {
      return Format::narrow(multiplies ? v * splat(v, 1 / (real * scale))
                                       : v / splat(v, real * scale));
    }
  }
};

// Minimum and maximum. Processors disagree about NaN and zeros, so these compare integer keys,
// which also spares 16-bit floats their conversions.
template <class Format, Reduce op>
struct FloatExtreme : IntegerOperator<typename Format::Bits, op> {
  using Bits = typename Format::Bits;

  // Keys put the NaNs at both ends. This shift wraps the losing end round to the winning one.
  static constexpr Bits shift = op == Reduce::min ? Format::fraction : -Format::fraction;

  // From sign and magnitude to two's complement order, or back.
  template <class V>
  static HWY_INLINE V reorder(V v) {
    return v ^ (hn::BroadcastSignBit(v) & splat(v, Format::magnitude));
  }

  template <class V>
  static HWY_INLINE auto open(V bytes) {
    const auto bits = as<Bits>(bytes);
    return reorder(bits) + splat(bits, shift);
  }

  template <class V>
  static HWY_INLINE V close(V key, int /*divisor*/) {
    return Format::with_plain_nans(reorder(key - splat(key, shift)));
  }
};

}  // namespace shoal::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
