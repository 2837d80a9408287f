// Reductions one element at a time, from their definitions. An element is its bits, zero-extended.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "shoal/types.hpp"

namespace shoal::test {

using Elements = std::vector<std::uint64_t>;

// A 16-bit float as the list of its values. Rounding searches the list for the nearest.
class HalfTable {
 public:
  explicit HalfTable(int fraction_bits) : one_(1 << fraction_bits), infinity_(0x8000 - one_) {
    const int bias = infinity_ / one_ / 2;
    // Infinity is listed as the next value up, which is what IEEE 754 rounds against.
    for (int bits = 0; bits <= infinity_; ++bits) {
      const int exponent = bits / one_;
      const int significand = bits % one_ + (exponent == 0 ? 0 : one_);
      values_.push_back(std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits));
    }
  }

  static const HalfTable& of(DataType type) {
    static const HalfTable float16(10);
    static const HalfTable bfloat16(7);
    return type == DataType::float16 ? float16 : bfloat16;
  }

  float value(std::uint64_t bits) const {
    const int index = bits % 0x8000;
    if (index > infinity_) return NAN;
    const float size = index == infinity_ ? INFINITY : static_cast<float>(values_[index]);
    return bits >= 0x8000 ? -size : size;
  }

  std::uint16_t nearest(float value) const {
    if (std::isnan(value)) return infinity_ + one_ / 2;
    const double size = std::min<double>(std::fabs(value), values_.back());
    auto index = std::lower_bound(values_.begin(), values_.end(), size) - values_.begin();
    if (index > 0) {
      const double middle = (values_[index - 1] + values_[index]) / 2;
      if (size < middle || (size == middle && index % 2 == 1)) --index;
    }
    return index + (std::signbit(value) ? 0x8000 : 0);
  }

 private:
  int one_;
  int infinity_;
  std::vector<double> values_;
};

template <class Real, class Decode>
Real reduce_reals(Reduce op, const Elements& elements, int divisor, Decode decode) {
  Real total = decode(elements[0]);
  for (std::size_t i = 1; i < elements.size() && !std::isnan(total); ++i) {
    const Real next = decode(elements[i]);
    const bool less = next < total || (next == total && std::signbit(next));
    if (op == Reduce::sum || op == Reduce::avg) {
      total += next;
    } else if (op == Reduce::prod) {
      total *= next;
    } else if (std::isnan(next) || less == (op == Reduce::min)) {
      total = next;
    }
  }
  if (op == Reduce::avg && std::isfinite(total)) {
    total /= static_cast<Real>(divisor);
  } else if (op == Reduce::avg) {
    // The sum behind an average must not overflow, so it is taken again in larger units.
    total = 0;
    for (const std::uint64_t bits : elements) total += std::ldexp(decode(bits), -20);
    total = std::ldexp(total / static_cast<Real>(divisor), 20);
  }
  return std::isnan(total) ? std::numeric_limits<Real>::quiet_NaN() : total;
}

inline std::uint64_t reduce_integers(DataType type, Reduce op, const Elements& elements,
                                     int divisor) {
  const __int128 modulus = __int128{1} << (8 * size_of(type));
  const auto value = [&](std::uint64_t bits) -> __int128 {
    return type <= DataType::int64 && bits >= modulus / 2 ? bits - modulus : bits;
  };
  std::uint64_t total = elements[0];
  for (std::size_t i = 1; i < elements.size(); ++i) {
    const std::uint64_t next = elements[i];
    switch (op) {
      case Reduce::sum: total += next; break;
      case Reduce::avg: break;
      case Reduce::prod: total *= next; break;
      case Reduce::min: total = value(next) < value(total) ? next : total; break;
      case Reduce::max: total = value(next) > value(total) ? next : total; break;
      case Reduce::bit_and: total &= next; break;
      case Reduce::bit_or: total |= next; break;
      case Reduce::bit_xor: total ^= next; break;
    }
    total &= modulus - 1;
  }
  if (op != Reduce::avg) return total;
  __int128 sum = 0;
  for (const std::uint64_t bits : elements) sum += value(bits);
  return (sum / divisor - (sum % divisor < 0 ? 1 : 0)) & (modulus - 1);
}

inline bool reduce_bools(Reduce op, const Elements& elements) {
  const std::size_t falses = std::count(elements.begin(), elements.end(), 0);
  const std::size_t trues = elements.size() - falses;
  if (op == Reduce::bit_xor) return trues % 2 == 1;
  return op == Reduce::sum || op == Reduce::max || op == Reduce::bit_or ? trues > 0 : falses == 0;
}

inline std::uint64_t reference(DataType type, Reduce op, const Elements& elements, int divisor) {
  switch (type) {
    case DataType::boolean: return reduce_bools(op, elements) ? 1 : 0;
    case DataType::float16:
    case DataType::bfloat16: {
      const HalfTable& table = HalfTable::of(type);
      const auto decode = [&](std::uint64_t bits) { return table.value(bits); };
      return table.nearest(reduce_reals<float>(op, elements, divisor, decode));
    }
    case DataType::float32: {
      const auto decode = [](std::uint32_t bits) { return std::bit_cast<float>(bits); };
      return std::bit_cast<std::uint32_t>(reduce_reals<float>(op, elements, divisor, decode));
    }
    case DataType::float64: {
      const auto decode = [](std::uint64_t bits) { return std::bit_cast<double>(bits); };
      return std::bit_cast<std::uint64_t>(reduce_reals<double>(op, elements, divisor, decode));
    }
    default: return reduce_integers(type, op, elements, divisor);
  }
}

}  // namespace shoal::test
