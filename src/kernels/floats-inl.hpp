// The float formats: how each widens for arithmetic and narrows for storage. Compiled once for each
// instruction set, hence the guard that toggles.
#if defined(SHOAL_KERNELS_FLOATS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_KERNELS_FLOATS_INL
#undef SHOAL_KERNELS_FLOATS_INL
#else
#define SHOAL_KERNELS_FLOATS_INL
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// The same bits, as lanes of T.
template <class T, class V>
HWY_INLINE auto as(V v) {
  return hn::BitCast(hn::Repartition<T, hn::DFromV<V>>(), v);
}

// A vector of the type of `like`, with `value` in every lane.
template <class V>
HWY_INLINE V splat(V /*like*/, hn::TFromV<V> value) {
  return hn::Set(hn::DFromV<V>(), value);
}

// Two vectors. For widened 16-bit floats, which elements go in which is up to the format.
template <class V>
struct Pair {
  V first;
  V second;
};

template <class V>
HWY_INLINE Pair<V> operator+(Pair<V> a, Pair<V> b) {
  return {a.first + b.first, a.second + b.second};
}

template <class V>
HWY_INLINE Pair<V> operator*(Pair<V> a, Pair<V> b) {
  return {a.first * b.first, a.second * b.second};
}

template <class V>
HWY_INLINE Pair<V> operator/(Pair<V> a, Pair<V> b) {
  return {a.first / b.first, a.second / b.second};
}

template <class V>
HWY_INLINE Pair<V> splat(Pair<V> like, float value) {
  return {splat(like.first, value), splat(like.first, value)};
}

// An IEEE format, seen as a signed integer.
template <class Signed, int fraction_bits>
struct Encoding {
  using Bits = Signed;
  static constexpr Bits magnitude = hwy::LimitsMax<Bits>();
  static constexpr Bits fraction = (Bits{1} << fraction_bits) - 1;
  static constexpr Bits infinity = magnitude - fraction;
  static constexpr Bits quiet_nan = infinity + (Bits{1} << (fraction_bits - 1));

  // Processors differ in which NaN they produce, and ranks must agree on every bit.
  template <class V>
  static HWY_INLINE V with_plain_nans(V bits) {
    const auto is_nan = (bits & splat(bits, magnitude)) > splat(bits, infinity);
    return hn::IfThenElse(is_nan, splat(bits, quiet_nan), bits);
  }
};

template <class T, class E>
struct NativeFormat : E {
  using Real = T;

  template <class V>
  static HWY_INLINE auto widen(V bytes) {
    return as<T>(bytes);
  }

  template <class V>
  static HWY_INLINE V narrow(V v) {
    const V plain = as<T>(splat(as<typename E::Bits>(v), E::quiet_nan));
    return hn::IfThenElse(hn::IsNaN(v), plain, v);
  }
};

using Float32Format = NativeFormat<float, Encoding<std::int32_t, 23>>;
using Float64Format = NativeFormat<double, Encoding<std::int64_t, 52>>;

// Splits into even and odd elements, which takes no shuffle. Highway's own conversion truncates.
struct BFloat16Format : Encoding<std::int16_t, 7> {
  using Real = float;
  static constexpr bool splits_even_from_odd = true;

  template <class V>
  static HWY_INLINE auto widen(V bytes) {
    const auto both = as<std::uint32_t>(bytes);
    const auto even = as<float>(hn::ShiftLeft<16>(both));
    return Pair<hn::Vec<hn::DFromV<decltype(even)>>>{even,
                                                     as<float>(both & splat(both, 0xffff0000))};
  }

  // Rounds in 16-bit lanes, twice as many at a time. A NaN's dropped half is zero here, since its
  // payload came from a bfloat16, so it cannot carry.
  template <class V>
  static HWY_INLINE auto narrow(Pair<V> v) {
    const auto even = as<std::uint32_t>(v.first);
    const auto odd = as<std::uint32_t>(v.second);
    const auto kept =
        hn::OddEven(as<std::uint16_t>(odd), as<std::uint16_t>(hn::ShiftRight<16>(even)));
    const auto dropped =
        hn::OddEven(as<std::uint16_t>(hn::ShiftLeft<16>(odd)), as<std::uint16_t>(even));
    // An odd `kept` lifts a tie above the half, and only then has the mean its top bit set.
    const auto lifted = hn::OrAnd(dropped, kept, splat(kept, 1));
    const auto carry = hn::ShiftRight<15>(hn::AverageRound(lifted, splat(kept, 0x7ffe)));
    return with_plain_nans(as<Bits>(kept + carry));
  }
};

struct Float16Format : Encoding<std::int16_t, 10> {
  using Real = float;

#if HWY_TARGET <= HWY_AVX2 || (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_EMU128)
  static constexpr bool splits_even_from_odd = false;

  template <class V>
  static HWY_INLINE auto widen(V bytes) {
    const hn::Repartition<float, hn::DFromV<V>> wide;
    const hn::Half<hn::DFromV<V>> half;
    return Pair<hn::Vec<decltype(wide)>>{
        hn::PromoteTo(wide, as<hwy::float16_t>(hn::LowerHalf(half, bytes))),
        hn::PromoteTo(wide, as<hwy::float16_t>(hn::UpperHalf(half, bytes)))};
  }

  // Two loads of half a vector spare a shuffle, which would compete with the conversions.
  static HWY_INLINE auto widen_at(const std::byte* from) {
    const hn::ScalableTag<float> wide;
    const hn::Half<hn::ScalableTag<std::uint8_t>> half;
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(from);
    return Pair<hn::Vec<decltype(wide)>>{
        hn::PromoteTo(wide, as<hwy::float16_t>(hn::LoadU(half, bytes))),
        hn::PromoteTo(wide, as<hwy::float16_t>(hn::LoadU(half, bytes + hn::Lanes(half))))};
  }

  template <class V>
  static HWY_INLINE auto narrow(Pair<V> v) {
    const hn::Rebind<hwy::float16_t, hn::DFromV<V>> half;
    return with_plain_nans(hn::Combine(hn::Repartition<Bits, hn::DFromV<V>>(),
                                       as<Bits>(hn::DemoteTo(half, v.second)),
                                       as<Bits>(hn::DemoteTo(half, v.first))));
  }
#else
  static constexpr bool splits_even_from_odd = true;

  // Without the instructions, Highway truncates and knows neither infinity nor NaN.
  template <class V>
  static HWY_INLINE auto widen(V bytes) {
    const auto both = as<std::int32_t>(bytes);
    return Pair<decltype(as<float>(both))>{to_float(both), to_float(hn::ShiftRight<16>(both))};
  }

  template <class V>
  static HWY_INLINE auto narrow(Pair<V> v) {
    return as<Bits>(from_float(v.first) | hn::ShiftLeft<16>(from_float(v.second)));
  }

 private:
  static constexpr std::int32_t bias_gap = (127 - 15) << 23;

  // From the lower half of each 32-bit lane.
  template <class V>
  static HWY_INLINE auto to_float(V bits) {
    const hn::RebindToFloat<hn::DFromV<V>> wide;
    const V size = bits & splat(bits, magnitude);
    const V gap = splat(bits, bias_gap);
    const V normal =
        hn::ShiftLeft<13>(size) + gap + hn::IfThenZeroElse(size < splat(bits, infinity), gap);
    const V subnormal = as<std::int32_t>(hn::ConvertTo(wide, size) * hn::Set(wide, 0x1p-24F));
    const V sign = hn::ShiftLeft<16>(bits ^ size);
    return as<float>(sign | hn::IfThenElse(size > splat(bits, fraction), normal, subnormal));
  }

  // Into the lower half of each 32-bit lane.
  template <class V>
  static HWY_INLINE auto from_float(V v) {
    const V size = hn::Abs(v);
    const auto bits = as<std::int32_t>(size);
    const auto odd = hn::ShiftRight<13>(bits) & splat(bits, 1);
    const auto rounded = hn::ShiftRight<13>(bits + odd + splat(bits, 0xfff - bias_gap));
    const auto normal = hn::Min(rounded, splat(bits, infinity));
    // The last place of 0.5 is worth 2^-24, as a subnormal's is, so the addition rounds for us.
    const V half = splat(v, 0.5F);
    const auto subnormal = as<std::int32_t>(size + half) - as<std::int32_t>(half);
    const auto is_subnormal = bits < as<std::int32_t>(splat(v, 0x1p-14F));
    const auto sign = hn::ShiftRight<16>(as<std::int32_t>(v)) & splat(bits, 0x8000);
    return hn::IfThenElse(bits > splat(bits, Float32Format::infinity), splat(bits, quiet_nan),
                          sign | hn::IfThenElse(is_subnormal, subnormal, normal));
  }
#endif
};

}  // namespace shoal::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
