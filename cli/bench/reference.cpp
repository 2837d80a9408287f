#include "bench/reference.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace shoal::cli {
namespace {

static_assert(std::endian::native == std::endian::little, "elements are cut from 64-bit words");

// The output function of SplitMix64.
std::uint64_t random_bits(int rank, std::size_t position) {
  std::uint64_t bits = (rank * Pattern::period + position + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

struct ReductionSpec {
  // Where many operands would make a result inexact or constant, only `limit` ranks contribute at
  // each position, and the others pass the identity. They take turns, so that all are checked.
  bool contributes(int rank, std::size_t position, int limit) const {
    return (rank + position) % ranks < static_cast<std::size_t>(limit);
  }

  DataType type;
  Reduce op;
  int ranks;
};

// Integers and bool, extended by their sign to 128 bits, which hold the sum behind any average.
struct IntegerModel : ReductionSpec {
  using Value = unsigned __int128;

  bool is_signed() const { return traits_of(type).name.starts_with("int"); }

  Value wrap(Value value) const {
    const int spare = type == DataType::boolean ? 127 : 128 - 8 * static_cast<int>(size_of(type));
    return is_signed() ? static_cast<__int128>(value << spare) >> spare : value << spare >> spare;
  }

  static bool less(Value a, Value b) { return static_cast<__int128>(a) < static_cast<__int128>(b); }

  Value input(int rank, std::size_t position) const {
    const Value bits = random_bits(rank, position);
    if (op == Reduce::bit_and && !contributes(rank, position, 2)) return wrap(~Value{0});
    if (op == Reduce::bit_or && !contributes(rank, position, 2)) return 0;
    // Even factors would soon make every product zero.
    return wrap(op == Reduce::prod ? bits | 1 : bits);
  }

  Value combine(Value a, Value b) const {
    switch (op) {
      case Reduce::prod: return wrap(a * b);
      case Reduce::min: return less(a, b) ? a : b;
      case Reduce::max: return less(a, b) ? b : a;
      case Reduce::bit_and: return a & b;
      case Reduce::bit_or: return a | b;
      case Reduce::bit_xor: return a ^ b;
      case Reduce::avg: return a + b;
      default: return wrap(a + b);
    }
  }

  Value average(Value sum) const {
    return less(sum, 0) ? ~(~sum / ranks) : sum / ranks;  // Toward minus infinity.
  }

  static std::uint64_t encode(Value value) { return static_cast<std::uint64_t>(value); }
};

struct FloatModel : ReductionSpec {
  using Value = double;

  int precision() const {
    switch (type) {
      case DataType::bfloat16: return 8;
      case DataType::float16: return 11;
      case DataType::float32: return 24;
      default: return 53;
    }
  }

  Value input(int rank, std::size_t position) const {
    const std::uint64_t bits = random_bits(rank, position);
    const double sign = (bits >> 63) != 0 ? -1 : 1;
    if (op == Reduce::prod) {
      // The longest significand of five factors is 3^5 = 243, which even bfloat16 holds.
      constexpr std::array<double, 5> factors = {0.5, 0.75, 1.5, 2, 3};
      return sign * (contributes(rank, position, 5) ? factors[bits % factors.size()] : 1);
    }
    const std::uint64_t largest_exact = std::uint64_t{1} << precision();
    const bool adds = op == Reduce::sum || op == Reduce::avg;
    const int terms =
        adds ? static_cast<int>(std::min<std::uint64_t>(ranks, largest_exact / 8)) : 1;
    if (adds && !contributes(rank, position, terms)) return 0;
    return sign * static_cast<double>(1 + bits % (largest_exact / terms));
  }

  Value combine(Value a, Value b) const {
    switch (op) {
      case Reduce::prod: return a * b;
      case Reduce::min: return std::min(a, b);
      case Reduce::max: return std::max(a, b);
      default: return a + b;
    }
  }

  Value average(Value sum) const { return sum / ranks; }

  // Rounds to nearest even, which only an average needs.
  std::uint64_t encode(Value value) const {
    if (type == DataType::float64) return std::bit_cast<std::uint64_t>(value);
    if (type == DataType::float32) return std::bit_cast<std::uint32_t>(static_cast<float>(value));
    if (value == 0) return 0;
    const int fraction_bits = precision() - 1;
    const int bias = type == DataType::float16 ? 15 : 127;
    const int exponent = std::max(std::ilogb(value), 1 - bias);
    // The significand's leading one adds the last 1 to the exponent field.
    const auto significand = std::lrint(std::ldexp(std::abs(value), fraction_bits - exponent));
    return (value < 0 ? 0x8000 : 0) + ((exponent + bias - 1) << fraction_bits) + significand;
  }
};

template <class Arithmetic>
std::vector<Pattern> patterns_for(const Arithmetic& arithmetic) {
  const std::size_t width = size_of(arithmetic.type);
  const Pattern zeros{width, std::vector<std::byte>(Pattern::period * width)};
  std::vector<Pattern> patterns(arithmetic.ranks + 1, zeros);
  for (std::size_t position = 0; position < Pattern::period; ++position) {
    const auto store = [&](int source, auto value) {
      const std::uint64_t bits = arithmetic.encode(value);
      std::memcpy(&patterns[source - Reference::reduced].elements[position * width], &bits, width);
    };
    typename Arithmetic::Value result{};
    for (int rank = 0; rank < arithmetic.ranks; ++rank) {
      const auto value = arithmetic.input(rank, position);
      store(rank, value);
      result = rank == 0 ? value : arithmetic.combine(result, value);
    }
    store(Reference::reduced, arithmetic.op == Reduce::avg ? arithmetic.average(result) : result);
  }
  return patterns;
}

Reduce on_bool(Reduce op) {
  if (op == Reduce::sum || op == Reduce::max) return Reduce::bit_or;
  return op == Reduce::prod || op == Reduce::min ? Reduce::bit_and : op;
}

}  // namespace

void Pattern::write(std::byte* data, std::size_t position, std::size_t count) const {
  for (position %= period; count > 0; position = 0) {
    const std::size_t run = std::min(count, period - position);
    std::memcpy(data, &elements[position * width], run * width);
    data += run * width;
    count -= run;
  }
}

std::uint64_t Pattern::differences(const std::byte* data, std::size_t position,
                                   std::size_t count) const {
  std::uint64_t found = 0;
  for (position %= period; count > 0; position = 0) {
    const std::size_t run = std::min(count, period - position);
    const std::byte* expected = &elements[position * width];
    if (std::memcmp(data, expected, run * width) != 0) {
      for (std::size_t at = 0; at < run * width; at += width) {
        found += std::memcmp(data + at, expected + at, width) != 0 ? 1 : 0;
      }
    }
    data += run * width;
    count -= run;
  }
  return found;
}

Reference::Reference(const Series& series, int ranks) {
  // A collective that does not reduce takes the inputs of the operator with the widest range.
  if (is_float(series.type)) {
    patterns_ = patterns_for(FloatModel{{series.type, series.op.value_or(Reduce::max), ranks}});
  } else {
    const Reduce op = series.op.value_or(Reduce::bit_xor);
    const bool boolean = series.type == DataType::boolean;
    patterns_ = patterns_for(IntegerModel{{series.type, boolean ? on_bool(op) : op, ranks}});
  }
}

}  // namespace shoal::cli
