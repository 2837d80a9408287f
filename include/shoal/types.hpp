// The C++ types of elements, and untyped views of buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <ranges>
#include <type_traits>

#include "shoal/export.hpp"
#include "shoal/traits.hpp"

namespace shoal {

/// IEEE binary16, for storage. Conversion from float rounds to nearest even.
struct SHOAL_API Float16 {
  Float16() = default;
  explicit Float16(float value);
  explicit operator float() const;

  std::uint16_t bits;
};

/// The upper half of a float32, for storage. Conversion from float rounds to nearest even.
struct SHOAL_API BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value);
  explicit operator float() const;

  std::uint16_t bits;
};

template <class T>
concept Element = (std::is_integral_v<T> && sizeof(T) <= 8) || std::is_same_v<T, std::byte> ||
                  std::is_same_v<T, float> || std::is_same_v<T, double> ||
                  std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

template <Element T>
constexpr DataType data_type_of() {
  if (std::is_same_v<T, bool>) return DataType::boolean;
  if (std::is_same_v<T, Float16>) return DataType::float16;
  if (std::is_same_v<T, BFloat16>) return DataType::bfloat16;
  if (std::is_same_v<T, float>) return DataType::float32;
  if (std::is_same_v<T, double>) return DataType::float64;
  constexpr int width = sizeof(T) == 8 ? 3 : sizeof(T) / 2;
  return static_cast<DataType>((std::is_signed_v<T> ? 0 : 4) + width);
}

template <class R>
concept ElementRange = std::ranges::contiguous_range<R> && std::ranges::sized_range<R> &&
    Element<std::ranges::range_value_t<R>>;

/// Memory that a call writes: any contiguous range, or a pointer with a count and a type.
struct Output {
  Output() = default;
  Output(void* data, std::size_t count, DataType type) : data(data), count(count), type(type) {}
  template <ElementRange R>
  requires std::ranges::output_range<R, std::ranges::range_value_t<R>> Output(R&& range)
      : Output(std::ranges::data(range), std::ranges::size(range),
               data_type_of<std::ranges::range_value_t<R>>()) {}

  void* data = nullptr;
  std::size_t count = 0;
  DataType type = DataType::uint8;
};

/// Memory that a call reads.
struct Input {
  Input() = default;
  Input(const void* data, std::size_t count, DataType type)
      : data(data), count(count), type(type) {}
  Input(Output output) : Input(output.data, output.count, output.type) {}
  template <ElementRange R>
  Input(const R& range)
      : Input(std::ranges::data(range), std::ranges::size(range),
              data_type_of<std::ranges::range_value_t<R>>()) {}

  const void* data = nullptr;
  std::size_t count = 0;
  DataType type = DataType::uint8;
};

}  // namespace shoal
