// Highway compiles this file once for each instruction set in targets.hpp.
#include "kernels/quantize.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "base/float_mode.hpp"
#include "kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/quantize.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "kernels/floats-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::HWY_NAMESPACE {
namespace {

using Reals = hn::ScalableTag<float>;
using Words = hn::ScalableTag<std::int32_t>;
using Limits = std::numeric_limits<float>;
using Block = std::array<float, block_values>;
constexpr std::size_t lanes = hn::MaxLanes(Reals());
static_assert(block_values % lanes == 0);

// A format rounds quotients of at most `largest` to codes, and reads codes as floats. A block with
// a NaN or an infinity keeps its finite values within `second_largest`, which frees two codes.
struct Int8 {
  static constexpr float largest = 127;
  static constexpr float second_largest = 126;
  static constexpr std::byte nan{0x80}, infinity{0x7f}, minus_infinity{0x81};
  using Codes = hn::Rebind<std::int8_t, Reals>;

  static HWY_INLINE void store(hn::Vec<Reals> quotients, std::byte* to) {
    // The last place of this number is worth 1, so the addition rounds for us.
    const auto offset = splat(quotients, 0x1.8p23F);
    const auto codes = as<std::int32_t>(quotients + offset) - as<std::int32_t>(offset);
    hn::StoreU(hn::DemoteTo(Codes(), codes), Codes(), reinterpret_cast<std::int8_t*>(to));
  }
  static HWY_INLINE hn::Vec<Reals> load(const std::byte* from) {
    const auto codes = hn::LoadU(Codes(), reinterpret_cast<const std::int8_t*>(from));
    return hn::ConvertTo(Reals(), hn::PromoteTo(Words(), codes));
  }
};

struct Fp8 {
  static constexpr float largest = 448;
  static constexpr float second_largest = 416;
  static constexpr std::byte nan{0x7f}, infinity{0x7e}, minus_infinity{0xfe};
  static constexpr std::int32_t bias_gap = (127 - 7) << 23;
  using Codes = hn::Rebind<std::uint8_t, Reals>;

  static HWY_INLINE void store(hn::Vec<Reals> quotients, std::byte* to) {
    const auto size = hn::Abs(quotients);
    const auto bits = as<std::int32_t>(size);
    const auto odd = hn::ShiftRight<20>(bits) & splat(bits, 1);
    const auto normal = hn::ShiftRight<20>(bits + odd + splat(bits, 0x7ffff - bias_gap));
    // The last place of 2^14 is worth 2^-9, as a subnormal's is, so the addition rounds for us.
    const auto offset = splat(size, 0x1p14F);
    const auto subnormal = as<std::int32_t>(size + offset) - as<std::int32_t>(offset);
    const auto is_subnormal = bits < as<std::int32_t>(splat(size, 0x1p-6F));
    const auto sign = hn::ShiftRight<24>(as<std::int32_t>(quotients)) & splat(bits, 0x80);
    const auto codes = sign | hn::IfThenElse(is_subnormal, subnormal, normal);
    hn::StoreU(hn::DemoteTo(Codes(), codes), Codes(), reinterpret_cast<std::uint8_t*>(to));
  }
  static HWY_INLINE hn::Vec<Reals> load(const std::byte* from) {
    const auto codes =
        hn::PromoteTo(Words(), hn::LoadU(Codes(), reinterpret_cast<const std::uint8_t*>(from)));
    const auto size = codes & splat(codes, 0x7f);
    const auto normal = hn::ShiftLeft<20>(size) + splat(codes, bias_gap);
    const auto subnormal = hn::ConvertTo(Reals(), size) * hn::Set(Reals(), 0x1p-9F);
    return as<float>(hn::ShiftLeft<24>(codes ^ size) |
                     hn::IfThenElse(size < splat(codes, 8), as<std::int32_t>(subnormal), normal));
  }
};

HWY_INLINE hn::Vec<Reals> load_reals(const void* from, std::size_t at) {
  const auto* bytes = static_cast<const std::uint8_t*>(from) + at * sizeof(float);
  return as<float>(hn::LoadU(hn::ScalableTag<std::uint8_t>(), bytes));
}

HWY_INLINE void store_reals(hn::Vec<Reals> values, void* to, std::size_t at) {
  auto* bytes = static_cast<std::uint8_t*>(to) + at * sizeof(float);
  hn::StoreU(as<std::uint8_t>(values), hn::ScalableTag<std::uint8_t>(), bytes);
}

// Whole vectors of values, each times its factor if there are any.
struct Values {
  const void* values;
  const float* factors;
  std::size_t count;

  HWY_INLINE hn::Vec<Reals> operator[](std::size_t at) const {
    const auto plain = load_reals(values, at);
    return factors == nullptr ? plain : plain * load_reals(factors, at);
  }
};

// Compared as integers, magnitudes keep their order, and a NaN is above them all.
HWY_INLINE std::int32_t largest_magnitude(Values values) {
  auto largest = hn::Zero(Words());
  for (std::size_t at = 0; at < values.count; at += lanes) {
    largest = hn::Max(largest, as<std::int32_t>(hn::Abs(values[at])));
  }
  return hn::GetLane(hn::MaxOfLanes(Words(), largest));
}

HWY_INLINE float scale_for(float magnitude, float limit) {
  const float scale = magnitude / limit;
  const bool clips = scale < Limits::min() && static_cast<double>(scale) * limit < magnitude;
  return clips ? scale + Limits::denorm_min() : scale;
}

// A quotient exceeds the largest code's value by a rounding error at most, and so rounds to it.
template <class Format>
HWY_INLINE void write_codes(Values values, float scale, std::byte* codes) {
  const auto divisor = hn::Set(Reals(), scale == 0 ? 1 : scale);
  for (std::size_t at = 0; at < values.count; at += lanes) {
    Format::store(values[at] / divisor, codes + at);
  }
}

template <class Format>
HWY_NOINLINE float quantize_row(const float* values, const float* factors, std::byte* codes,
                                std::size_t count) {
  const Values most{values, factors, count - count % lanes};
  std::array<float, lanes> padded{};
  for (std::size_t at = most.count; at < count; ++at) {
    padded[at - most.count] = factors == nullptr ? values[at] : values[at] * factors[at];
  }
  const Values rest{padded.data(), nullptr, lanes};
  const std::int32_t magnitude = std::max(largest_magnitude(most), largest_magnitude(rest));
  if (magnitude >= Float32Format::infinity) {
    std::fill_n(codes, count, std::byte{0});
    return Limits::quiet_NaN();
  }
  const float scale = scale_for(std::bit_cast<float>(magnitude), Format::largest);
  write_codes<Format>(most, scale, codes);
  std::array<std::byte, lanes> last;
  write_codes<Format>(rest, scale, last.data());
  std::copy_n(last.begin(), count - most.count, codes + most.count);
  return scale;
}

// Unless the scale is subnormal, no value comes back larger than the block's largest. So neither
// that value nor an average can overflow.
HWY_INLINE float block_scale(std::int32_t magnitude_bits, float limit) {
  const auto magnitude = std::bit_cast<float>(magnitude_bits);
  const float scale = scale_for(magnitude, limit);
  const bool grows = scale > Limits::min() && scale * limit > magnitude;
  return std::bit_cast<float>(std::bit_cast<std::int32_t>(scale) - (grows ? 1 : 0));
}

// For a block that is short, or has a NaN or an infinity.
template <class Format>
HWY_NOINLINE void encode_irregular(const std::byte* from, std::byte* to, std::size_t count) {
  Block values{};
  std::memcpy(values.data(), from, count * sizeof(float));
  Block finite;
  for (std::size_t i = 0; i < block_values; ++i)
    finite[i] = std::isfinite(values[i]) ? values[i] : 0;
  const bool is_finite = finite == values;
  const Values all{finite.data(), nullptr, block_values};
  float scale =
      block_scale(largest_magnitude(all), is_finite ? Format::largest : Format::second_largest);
  std::array<std::byte, block_values> codes;
  write_codes<Format>(all, scale, codes.data());
  for (std::size_t i = 0; i < count; ++i) {
    if (std::isnan(values[i])) codes[i] = Format::nan;
    if (std::isinf(values[i])) codes[i] = values[i] > 0 ? Format::infinity : Format::minus_infinity;
  }
  if (!is_finite) scale = -scale;
  std::memcpy(to, &scale, sizeof scale);
  std::memcpy(to + sizeof scale, codes.data(), count);
}

template <class Format>
HWY_NOINLINE void encode(const std::byte* from, std::byte* to, std::size_t count) {
  for (; count >= block_values; count -= block_values) {
    const Values values{from, nullptr, block_values};
    const std::int32_t magnitude = largest_magnitude(values);
    if (magnitude < Float32Format::infinity) {
      const float scale = block_scale(magnitude, Format::largest);
      std::memcpy(to, &scale, sizeof scale);
      write_codes<Format>(values, scale, to + sizeof scale);
    } else {
      encode_irregular<Format>(from, to, block_values);
    }
    from += sizeof(Block);
    to += encoded_bytes(block_values);
  }
  if (count != 0) encode_irregular<Format>(from, to, count);
}

template <class Format, bool adds>
HWY_INLINE void read_codes(const std::byte* codes, float scale, void* to) {
  const auto factor = hn::Set(Reals(), scale);
  for (std::size_t at = 0; at < block_values; at += lanes) {
    const auto values = Format::load(codes + at) * factor;
    store_reals(adds ? load_reals(to, at) + values : values, to, at);
  }
}

template <class Format>
HWY_NOINLINE void decode_irregular(const std::byte* from, float scale, std::byte* to,
                                   std::size_t count, bool adds) {
  std::array<std::byte, block_values> codes{};
  std::memcpy(codes.data(), from, count);
  Block values;
  read_codes<Format, false>(codes.data(), std::abs(scale), values.data());
  for (std::size_t i = 0; std::signbit(scale) && i < count; ++i) {
    if (codes[i] == Format::nan) values[i] = Limits::quiet_NaN();
    if (codes[i] == Format::infinity) values[i] = Limits::infinity();
    if (codes[i] == Format::minus_infinity) values[i] = -Limits::infinity();
  }
  if (adds) {
    Block sums;
    std::memcpy(sums.data(), to, count * sizeof(float));
    for (std::size_t i = 0; i < count; ++i) values[i] += sums[i];
  }
  std::memcpy(to, values.data(), count * sizeof(float));
}

template <class Format, bool adds>
HWY_NOINLINE void decode(const std::byte* from, std::byte* to, std::size_t count) {
  for (std::size_t at = 0; at < count; at += block_values) {
    const std::byte* const block = from + encoded_bytes(at);
    std::byte* const values = to + at * sizeof(float);
    const std::size_t length = std::min(block_values, count - at);
    float scale = 0;
    std::memcpy(&scale, block, sizeof scale);
    if (length == block_values && !std::signbit(scale)) {
      read_codes<Format, adds>(block + sizeof scale, scale, values);
    } else {
      decode_irregular<Format>(block + sizeof scale, scale, values, length, adds);
    }
  }
}

// `kernel`, whatever the calling thread's floating-point mode.
template <auto kernel, class Result, class... Arguments>
Result in_default_mode(Arguments... arguments) {
  const DefaultFloatMode mode;
  return kernel(arguments...);
}

template <class Format>
constexpr QuantizeKernels kernels_of{
    in_default_mode<quantize_row<Format>>, in_default_mode<encode<Format>>,
    in_default_mode<decode<Format, false>>, in_default_mode<decode<Format, true>>};

const QuantizeKernels& target_quantize_kernels(Quantization format) {
  return format == Quantization::int8 ? kernels_of<Int8> : kernels_of<Fp8>;
}

}  // namespace
}  // namespace shoal::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail {

HWY_EXPORT(target_quantize_kernels);

const QuantizeKernels& best_quantize_kernels(Quantization format) {
  return HWY_DYNAMIC_DISPATCH(target_quantize_kernels)(format);
}

}  // namespace shoal::detail
#endif
