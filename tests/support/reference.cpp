#include "support/reference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
#include <tuple>

namespace shoal::test {
namespace {

static_assert(std::endian::native == std::endian::little);
constexpr std::size_t period = 1021;
constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

// A 16-bit float's fraction bits and exponent bias.
struct Half {
  explicit Half(DataType type)
      : fraction(type == DataType::float16 ? 10 : 7), bias(type == DataType::float16 ? 15 : 127) {}
  std::uint64_t infinite() const { return std::uint64_t(2 * bias + 1) << fraction; }

  int fraction;
  int bias;
};

double decode(DataType type, std::uint64_t bits) {
  if (type == DataType::float64) return std::bit_cast<double>(bits);
  if (type == DataType::float32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  const Half half(type);
  const double sign = (bits & 0x8000) != 0 ? -1 : 1;
  bits &= 0x7fff;
  if (bits >= half.infinite()) return bits == half.infinite() ? sign * infinity : nan;
  const int exponent = std::max(1, static_cast<int>(bits >> half.fraction));
  const auto digits = static_cast<double>(bits - (std::uint64_t(exponent - 1) << half.fraction));
  return sign * std::ldexp(digits, exponent - half.bias - half.fraction);
}

// Rounds to nearest even.
std::uint64_t encode(DataType type, double value) {
  if (std::isnan(value)) value = nan;
  if (type == DataType::float64) return std::bit_cast<std::uint64_t>(value);
  if (type == DataType::float32) return std::bit_cast<std::uint32_t>(static_cast<float>(value));
  const Half half(type);
  if (std::isnan(value)) return half.infinite() | 1U << (half.fraction - 1);
  const std::uint64_t sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isinf(value)) return sign | half.infinite();
  const int exponent = std::max(std::ilogb(value), 1 - half.bias);
  const auto digits = static_cast<std::uint64_t>(
      std::nearbyint(std::ldexp(std::abs(value), half.fraction - exponent)));
  return sign | std::min(half.infinite(),
                         (std::uint64_t(exponent + half.bias - 1) << half.fraction) + digits);
}

std::uint64_t reduce_floats(DataType type, Reduce op, const std::vector<std::uint64_t>& elements) {
  // A double has enough digits that rounding it again gives the result of float arithmetic.
  const auto round = [&](double value) -> double {
    return type == DataType::float64 ? value : static_cast<float>(value);
  };
  double result = decode(type, elements[0]);
  for (std::size_t rank = 1; rank < elements.size(); ++rank) {
    const double next = decode(type, elements[rank]);
    const bool less = next < result || (next == result && std::signbit(next));
    if (std::isnan(result) || std::isnan(next)) {
      result = nan;
    } else if (op == Reduce::min || op == Reduce::max) {
      result = less == (op == Reduce::min) ? next : result;
    } else {
      result = round(op == Reduce::prod ? result * next : result + next);
    }
  }
  if (op != Reduce::avg) return encode(type, result);
  // The sum behind an average must not overflow, so then it is taken in larger units.
  const double unit = std::isfinite(result) ? 1 : 0x1p20;
  if (unit != 1) {
    result = 0;
    for (const std::uint64_t each : elements) result = round(result + decode(type, each) / unit);
  }
  result = round(result / static_cast<double>(elements.size())) * unit;
  return encode(type, result);
}

std::uint64_t reduce_integers(DataType type, Reduce op,
                              const std::vector<std::uint64_t>& elements) {
  const std::size_t spare = 64 - 8 * size_of(type);
  const auto number = [&](std::uint64_t bits) -> __int128 {
    if (type <= DataType::int64) return static_cast<std::int64_t>(bits << spare) >> spare;
    return bits << spare >> spare;
  };
  if (type == DataType::boolean && op == Reduce::sum) op = Reduce::bit_or;
  std::uint64_t result = elements[0];
  for (std::size_t rank = 1; rank < elements.size(); ++rank) {
    const std::uint64_t next = elements[rank];
    switch (op) {
      case Reduce::sum: result += next; break;
      case Reduce::avg: break;
      case Reduce::prod: result *= next; break;
      case Reduce::min: result = number(next) < number(result) ? next : result; break;
      case Reduce::max: result = number(next) > number(result) ? next : result; break;
      case Reduce::bit_and: result &= next; break;
      case Reduce::bit_or: result |= next; break;
      case Reduce::bit_xor: result ^= next; break;
    }
  }
  if (op == Reduce::avg) {
    __int128 sum = 0;
    for (const std::uint64_t each : elements) sum += number(each);
    const __int128 ranks = elements.size();
    result = static_cast<std::uint64_t>(sum / ranks - (sum % ranks < 0 ? 1 : 0));
  }
  return result << spare >> spare;
}

// Float32 reduces these without rounding, for up to 36 ranks, but 16 bits do not. Some are so large
// that their sum overflows the type.
double make_exact_float(DataType type, Reduce op, int rank, std::size_t position) {
  const std::uint64_t random = mix(rank, position);
  const double sign = (random & 1) != 0 ? -1 : 1;
  if (op == Reduce::prod) {
    if ((rank + position) % 40 >= 12) return sign;
    return std::ldexp(sign * (rank < 12 ? 1.5 : 1), static_cast<int>(random % 3) - 1);
  }
  const double digits = sign * static_cast<double>(1 + (random >> 8) % 255);
  if (position % 4 != 0) return digits;
  if (type == DataType::float16) return digits * 256;
  return op == Reduce::avg ? std::ldexp(digits, type == DataType::float64 ? 1016 : 120) : digits;
}

double make_float(DataType type, Reduce op, Floats floats, int rank, std::size_t position) {
  if (floats == Floats::exact) return make_exact_float(type, op, rank, position);
  const std::uint64_t random = mix(rank, position);
  const double sign = (random & 1) != 0 ? -1 : 1;
  if (position % 41 == 0) return sign * 0.0;
  if (position % 13 == 0 && random % 3 == 0) {
    constexpr double specials[] = {nan, infinity, 1e-7, 1e-39, 6e4, 3e38};
    return sign * specials[(random >> 8) % std::size(specials)];
  }
  return sign * std::ldexp(static_cast<double>(random >> 11), static_cast<int>(random % 7) - 55);
}

// Biased where uniform bits would reduce to a constant, and so hide a lost contribution.
std::uint64_t make_integer(DataType type, Reduce op, int ranks, std::uint64_t random) {
  const bool rare = mix(random) % (ranks + 1) == 0;
  if (type == DataType::boolean) {
    return rare != (op == Reduce::prod || op == Reduce::min || op == Reduce::bit_and);
  }
  if (op == Reduce::prod) return random | 1;
  if (op == Reduce::bit_and && !rare) return ~(std::uint64_t{1} << random % 64);
  if (op == Reduce::bit_or && !rare) return std::uint64_t{1} << random % 64;
  return random;
}

}  // namespace

std::uint64_t mix(std::uint64_t a, std::uint64_t b, std::uint64_t c) {
  std::uint64_t state = 0;
  for (const std::uint64_t word : {a, b, c}) {
    state = (state + word + 1) * 0x9e3779b97f4a7c15;
    state ^= state >> 29;
  }
  return state;
}

std::uint64_t reduce_element(DataType type, Reduce op, const std::vector<std::uint64_t>& elements) {
  return is_float(type) ? reduce_floats(type, op, elements) : reduce_integers(type, op, elements);
}

const Sequences& Sequences::of(DataType type, Reduce op, int ranks, Floats floats) {
  // One for each thread: a lock would order the ranks, and so hide races from ThreadSanitizer.
  thread_local std::map<std::tuple<DataType, Reduce, int, Floats>, Sequences> made;
  return made.try_emplace({type, op, ranks, floats}, type, op, ranks, floats).first->second;
}

Sequences::Sequences(DataType type, Reduce op, int ranks, Floats floats)
    : width_(size_of(type)), periods_(ranks + 1, std::vector<std::byte>(period * width_)) {
  std::vector<std::uint64_t> elements(ranks);
  for (std::size_t position = 0; position < period; ++position) {
    for (int rank = 0; rank < ranks; ++rank) {
      elements[rank] = is_float(type) ? encode(type, make_float(type, op, floats, rank, position))
                                      : make_integer(type, op, ranks, mix(rank, position));
      std::memcpy(&periods_[rank + 1][position * width_], &elements[rank], width_);
    }
    const std::uint64_t result = reduce_element(type, op, elements);
    std::memcpy(&periods_[0][position * width_], &result, width_);
  }
}

void Sequences::write(int source, std::size_t position, std::size_t count, std::byte* to) const {
  for (position %= period; count > 0; position = 0) {
    const std::size_t run = std::min(count, period - position);
    std::memcpy(to, &periods_[source + 1][position * width_], run * width_);
    to += run * width_;
    count -= run;
  }
}

}  // namespace shoal::test
