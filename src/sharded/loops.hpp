// The SIMD loops of topk and layer_norm. Their results do not depend on the instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

namespace shoal::layouts {

// Orders floats by their bits, seen as a signed integer. NaN is the largest, and -0 equals +0.
template <class Bits>
struct FloatOrder {
  static constexpr Bits magnitude = std::numeric_limits<Bits>::max();

  // The better value has the greater key.
  Bits key(Bits bits) const {
    const Bits size = bits & magnitude;
    return (size > infinity ? magnitude : bits < 0 ? -size : size) ^ flip;
  }

  Bits infinity;
  Bits flip;  // 0 where the largest is best, and -1 where the smallest is.
};

// The index of the first of `count` floats whose key exceeds `threshold`, or `count`.
template <class Bits>
using FindBetter = std::size_t (*)(const std::byte* floats, std::size_t count,
                                   FloatOrder<Bits> order, Bits threshold);

struct Deviations {
  double sum = 0;
  double squares = 0;
};

struct Normalisation {
  double mean;
  double scale;
};

template <class Real>
struct RealLoops {
  Deviations (*deviations)(const Real* x, std::size_t count, double from);
  // `out` may be `x`.
  void (*normalise)(const Real* x, const Real* weight, const Real* bias, std::size_t count,
                    Normalisation by, Real* out);
};

struct Loops {
  FindBetter<std::int16_t> find_better16;
  FindBetter<std::int32_t> find_better32;
  FindBetter<std::int64_t> find_better64;
  RealLoops<float> floats;
  RealLoops<double> doubles;
};

const Loops& best_loops();

}  // namespace shoal::layouts
