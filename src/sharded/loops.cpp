// Highway compiles this file once for each instruction set. The compiler vectorises plain loops.
#include "sharded/loops.hpp"

#include <cstring>

#include "kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "sharded/loops.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shoal::layouts::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <class Bits>
std::size_t find_better(const std::byte* floats, std::size_t count, FloatOrder<Bits> order,
                        Bits threshold) {
  const hn::ScalableTag<Bits> d;
  const auto magnitude = hn::Set(d, FloatOrder<Bits>::magnitude);
  std::size_t index = 0;
  for (; index + hn::Lanes(d) <= count; index += hn::Lanes(d)) {
    const auto bits = hn::LoadU(d, reinterpret_cast<const Bits*>(floats) + index);
    const auto size = bits & magnitude;
    const auto sign = hn::BroadcastSignBit(bits);
    const auto key =
        hn::IfThenElse(size > hn::Set(d, order.infinity), magnitude, (size ^ sign) - sign);
    const std::intptr_t lane =
        hn::FindFirstTrue(d, (key ^ hn::Set(d, order.flip)) > hn::Set(d, threshold));
    if (lane >= 0) return index + lane;
  }
  for (; index < count; ++index) {
    Bits bits;
    std::memcpy(&bits, floats + index * sizeof bits, sizeof bits);
    if (order.key(bits) > threshold) break;
  }
  return index;
}

template <class D>
HWY_INLINE auto load_doubles(D d, const double* x) {
  return hn::LoadU(d, x);
}

template <class D>
HWY_INLINE auto load_doubles(D d, const float* x) {
  return hn::PromoteTo(d, hn::LoadU(hn::Rebind<float, D>(), x));
}

// Element i goes to accumulator i % 16, however wide a vector is.
template <class Real>
Deviations deviations(const Real* x, std::size_t count, double from) {
  constexpr std::size_t ways = 16;
  constexpr hn::ScalableTag<double> d;
  constexpr std::size_t lanes = hn::MaxLanes(d);
  double sums[ways] = {};
  double squares[ways] = {};
  std::size_t index = 0;
  for (; index + ways <= count; index += ways) {
#pragma GCC unroll 8
    for (std::size_t way = 0; way < ways; way += lanes) {
      const auto deviation = load_doubles(d, x + index + way) - hn::Set(d, from);
      hn::StoreU(hn::LoadU(d, sums + way) + deviation, d, sums + way);
      hn::StoreU(hn::LoadU(d, squares + way) + deviation * deviation, d, squares + way);
    }
  }
  Deviations total;
  for (std::size_t way = 0; way < ways; ++way) {
    const double deviation = index + way < count ? x[index + way] - from : 0;
    total.sum += sums[way] + deviation;
    total.squares += squares[way] + deviation * deviation;
  }
  return total;
}

// The mean is subtracted in two parts, since a large one has more digits than a float holds.
template <class Real>
void normalise(const Real* x, const Real* weight, const Real* bias, std::size_t count,
               Normalisation by, Real* out) {
  const auto high = static_cast<Real>(by.mean);
  const auto low = static_cast<Real>(by.mean - high);
  const auto scale = static_cast<Real>(by.scale);
  for (std::size_t i = 0; i < count; ++i)
    out[i] = (x[i] - high - low) * scale * weight[i] + bias[i];
}

}  // namespace

const Loops& loops() {
  static constexpr Loops table = {find_better<std::int16_t>,
                                  find_better<std::int32_t>,
                                  find_better<std::int64_t>,
                                  {deviations<float>, normalise<float>},
                                  {deviations<double>, normalise<double>}};
  return table;
}

}  // namespace shoal::layouts::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::layouts {

HWY_EXPORT(loops);

const Loops& best_loops() { return HWY_DYNAMIC_DISPATCH(loops)(); }

}  // namespace shoal::layouts
#endif
