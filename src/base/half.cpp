// Scalar conversions of the 16-bit floats, for users' set-up code. Reductions use src/kernels.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "shoal/types.hpp"

namespace shoal {
namespace {

constexpr std::uint32_t float_infinity = 0x7f800000;

// Drops the lowest `bits` bits, rounding to nearest even.
std::uint16_t round_off(std::uint32_t value, int bits) {
  return (value + (1U << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits;
}

}  // namespace

// It uses only integer arithmetic, so the thread's floating-point mode does not matter.
Float16::Float16(float value) {
  const auto sign =
      static_cast<std::uint16_t>((std::bit_cast<std::uint32_t>(value) >> 16) & 0x8000);
  const std::uint32_t raw = std::bit_cast<std::uint32_t>(value) & 0x7fffffff;
  if (raw > float_infinity) {
    bits = 0x7e00;
  } else if (raw >= std::bit_cast<std::uint32_t>(65520.0F)) {
    bits = sign | 0x7c00;
  } else if (raw < std::bit_cast<std::uint32_t>(0x1p-14F)) {
    // A subnormal counts in units of 2^-24.
    const int dropped = std::min(126 - static_cast<int>(raw >> 23), 25);
    bits = sign | round_off((raw & 0x7fffff) | 0x800000, dropped);
  } else {
    bits = sign | round_off(raw - ((127 - 15) << 23), 13);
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
  bits = (raw & 0x7fffffff) > float_infinity ? 0x7fc0 : round_off(raw, 16);
}

BFloat16::operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

}  // namespace shoal
