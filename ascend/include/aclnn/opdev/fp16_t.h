/* op::fp16_t, an IEEE binary16 number for host code in C++. It needs no library. */
#ifndef SHOAL_ACLNN_FP16_T_H_
#define SHOAL_ACLNN_FP16_T_H_

#include <stdint.h>

#ifdef __cplusplus
#include <cmath>
#include <type_traits>

namespace op {

/* Two of them give another, rounded to nearest even. Otherwise it behaves as a float. */
struct fp16_t {
  constexpr fp16_t() : val(0) {}
  template <class T, class = typename std::enable_if<std::is_arithmetic<T>::value>::type>
  fp16_t(T value) : val(bits_of(static_cast<double>(value))) {}

  operator float() const {
    const int exponent = val >> 10 & 31;
    const int fraction = val & 1023;
    const float size = exponent == 31 ? (fraction == 0 ? HUGE_VALF : std::nanf(""))
                       : exponent == 0
                           ? std::ldexp(static_cast<float>(fraction), -24)
                           : std::ldexp(static_cast<float>(1024 + fraction), exponent - 25);
    return (val & 0x8000) != 0 ? -size : size;
  }

  fp16_t operator-() const { return -static_cast<float>(*this); }
  fp16_t& operator+=(double other) { return *this = static_cast<double>(*this) + other; }
  fp16_t& operator-=(double other) { return *this = static_cast<double>(*this) - other; }
  fp16_t& operator*=(double other) { return *this = static_cast<double>(*this) * other; }
  fp16_t& operator/=(double other) { return *this = static_cast<double>(*this) / other; }

  uint16_t val;

 private:
  static uint16_t bits_of(double value) {
    const int sign = std::signbit(value) ? 0x8000 : 0;
    const double size = std::fabs(value);
    if (std::isnan(value)) return static_cast<uint16_t>(sign | 0x7E00);
    if (size >= 65520) return static_cast<uint16_t>(sign | 0x7C00);
    const int exponent = size < 1.0 / 16384 ? -14 : std::ilogb(size);
    /* The leading one, and any carry from rounding, add to the exponent's field. */
    const int steps = static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
    return static_cast<uint16_t>(sign | (((exponent + 14) << 10) + steps));
  }
};

/* Templates, so that they do not compete with the built-in operators for mixed operands. */
template <class T>
using if_fp16 = typename std::enable_if<std::is_same<T, fp16_t>::value, T>::type;

template <class T>
if_fp16<T> operator+(T a, T b) {
  return a += b;
}
template <class T>
if_fp16<T> operator-(T a, T b) {
  return a -= b;
}
template <class T>
if_fp16<T> operator*(T a, T b) {
  return a *= b;
}
template <class T>
if_fp16<T> operator/(T a, T b) {
  return a /= b;
}

}  // namespace op
#endif

#endif
