// Element types, operators, and untyped views of buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <ranges>
#include <string_view>
#include <type_traits>

#include "shoal/export.hpp"

namespace shoal {

enum class DataType : std::uint8_t {
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  boolean,
};
inline constexpr int data_type_count = 13;

/// Sums and products of integers wrap. The sum behind an `avg` never overflows, and for integers is
/// divided toward minus infinity. NaN propagates through every operator, and -0 is less than +0. On
/// bool, `sum` is or and `prod` is and. Floats have no bitwise operators, and bool has no `avg`.
enum class Reduce : std::uint8_t { sum, prod, min, max, avg, bit_and, bit_or, bit_xor };
inline constexpr int reduce_count = 8;

enum class Collective : std::uint8_t {
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  reduce_scatter,
  gather,
  scatter,
  all_to_all,
  barrier,
  all_gather_v,
  reduce_scatter_v,
  all_to_all_v,
  send,
  recv,
};
inline constexpr int collective_count = 14;

/// The enumerator's name, except that `DataType::boolean` is "bool".
SHOAL_API std::string_view to_string(DataType type);
SHOAL_API std::string_view to_string(Reduce op);
SHOAL_API std::string_view to_string(Collective collective);

/// The inverses of `to_string`. An unknown name throws an error that lists the valid ones.
SHOAL_API DataType parse_data_type(std::string_view name);
SHOAL_API Reduce parse_reduce(std::string_view name);
SHOAL_API Collective parse_collective(std::string_view name);

constexpr std::size_t size_of(DataType type) {
  constexpr std::uint8_t sizes[data_type_count] = {1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 1};
  return sizes[static_cast<int>(type)];
}

constexpr bool is_float(DataType type) {
  return type >= DataType::float16 && type <= DataType::float64;
}

constexpr bool can_reduce(DataType type, Reduce op) {
  return is_float(type) ? op <= Reduce::avg : type != DataType::boolean || op != Reduce::avg;
}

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
