#include "staging.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace shoal::python {
namespace {

template <std::size_t size>
void copy_each(std::byte* to, std::ptrdiff_t to_stride, const std::byte* from,
               std::ptrdiff_t from_stride, std::ptrdiff_t count) {
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride, from + i * from_stride, size);
  }
}

void copy_row(std::byte* to, std::ptrdiff_t to_stride, const std::byte* from,
              std::ptrdiff_t from_stride, std::ptrdiff_t count, std::size_t size) {
  // The copy's side is contiguous, so equal strides mean that both sides are.
  if (to_stride == from_stride) {
    std::memcpy(to, from, count * size);
    return;
  }
  switch (size) {
    case 1: return copy_each<1>(to, to_stride, from, from_stride, count);
    case 2: return copy_each<2>(to, to_stride, from, from_stride, count);
    case 4: return copy_each<4>(to, to_stride, from, from_stride, count);
    case 8: return copy_each<8>(to, to_stride, from, from_stride, count);
    default: return copy_each<16>(to, to_stride, from, from_stride, count);
  }
}

}  // namespace

Staging::Staging(std::byte* array, const std::vector<Axis>& axes, std::size_t element_size,
                 std::size_t swap_width)
    : array_(array), element_size_(element_size), swap_width_(swap_width), bytes_(element_size) {
  for (const Axis& axis : axes) {
    if (axis.length == 1) continue;
    if (__builtin_mul_overflow(bytes_, axis.length, &bytes_)) throw std::bad_alloc();
    if (!axes_.empty() && axes_.back().stride == axis.length * axis.stride) {
      axes_.back() = {axes_.back().length * axis.length, axis.stride};
    } else {
      axes_.push_back(axis);
    }
  }
  if (axes_.empty()) axes_.push_back({1, static_cast<std::ptrdiff_t>(element_size)});
  copy_ = std::make_unique_for_overwrite<std::byte[]>(bytes_);
}

// No element repeats if each axis steps over all that the axes with smaller strides span.
bool Staging::may_repeat() const {
  std::vector<Axis> sorted = axes_;
  for (Axis& axis : sorted) axis.stride = std::abs(axis.stride);
  std::sort(sorted.begin(), sorted.end(), [](Axis a, Axis b) { return a.stride < b.stride; });
  auto span = static_cast<std::ptrdiff_t>(element_size_);
  for (const Axis& axis : sorted) {
    if (axis.stride < span) return true;
    span += (axis.length - 1) * axis.stride;
  }
  return false;
}

Bounds Staging::bounds() const {
  const auto first = reinterpret_cast<std::uintptr_t>(array_);
  Bounds bounds{first, first + element_size_};
  for (const Axis& axis : axes_) {
    (axis.stride < 0 ? bounds.low : bounds.high) += (axis.length - 1) * axis.stride;
  }
  return bounds;
}

// Copies the block that begins at `array` and has the axes from `axis` on. Returns its end in the
// copy.
template <bool packs>
std::byte* Staging::copy_from(std::size_t axis, std::byte* array, std::byte* copy) const {
  const auto [length, stride] = axes_[axis];
  if (axis + 1 < axes_.size()) {
    for (std::ptrdiff_t i = 0; i < length; ++i) {
      copy = copy_from<packs>(axis + 1, array + i * stride, copy);
    }
    return copy;
  }
  if constexpr (packs) {
    copy_row(copy, element_size_, array, stride, length, element_size_);
  } else {
    copy_row(array, stride, copy, element_size_, length, element_size_);
  }
  return copy + length * element_size_;
}

void Staging::swap_bytes() const {
  if (swap_width_ == 0) return;
  for (std::byte* each = data(); each != data() + bytes_; each += swap_width_) {
    std::reverse(each, each + swap_width_);
  }
}

void Staging::pack() const {
  copy_from<true>(0, array_, data());
  swap_bytes();
}

void Staging::unpack() const {
  swap_bytes();
  copy_from<false>(0, array_, data());
}

}  // namespace shoal::python
