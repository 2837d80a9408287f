// Scalar conversions of the 16-bit floats, for users' set-up code. Reductions use src/kernels.
#include <bit>
#include <cmath>
#include <cstdint>

#include "shoal/types.hpp"

namespace shoal {

Float16::Float16(float value) {
  const auto sign =
      static_cast<std::uint16_t>((std::bit_cast<std::uint32_t>(value) >> 16) & 0x8000);
  const float magnitude = std::fabs(value);
  const auto raw = std::bit_cast<std::uint32_t>(magnitude);
  if (std::isnan(value)) {
    bits = 0x7e00;
  } else if (magnitude >= 65520.0F) {
    bits = sign | 0x7c00;
  } else if (magnitude < 0x1p-14F) {
    bits = sign | static_cast<std::uint16_t>(std::nearbyint(magnitude * 0x1p24F));
  } else {
    const std::uint32_t rounded = raw + 0xfff + ((raw >> 13) & 1);
    bits = sign | static_cast<std::uint16_t>((rounded >> 13) - ((127 - 15) << 10));
  }
}

Float16::operator float() const {
  const int exponent = (bits >> 10) & 0x1f;
  const int fraction = bits & 0x3ff;
  float magnitude = fraction == 0 ? INFINITY : NAN;
  if (exponent == 0) {
    magnitude = static_cast<float>(fraction) * 0x1p-24F;
  } else if (exponent != 0x1f) {
    magnitude = std::bit_cast<float>(((exponent + 127 - 15) << 23) | (fraction << 13));
  }
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

BFloat16::BFloat16(float value) {
  const auto raw = std::bit_cast<std::uint32_t>(value);
  bits = std::isnan(value) ? 0x7fc0 : (raw + 0x7fff + ((raw >> 16) & 1)) >> 16;
}

BFloat16::operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

}  // namespace shoal
