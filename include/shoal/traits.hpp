// Element types, operators and collectives, and the tables that describe them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string_view>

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

/// Sums and products of integers wrap. The sum behind an `avg` never overflows, and for integers is
/// divided toward minus infinity. NaN propagates through every operator, and -0 is less than +0. On
/// bool, `sum` is or and `prod` is and. Floats have no bitwise operators, and bool has no `avg`.
enum class Reduce : std::uint8_t { sum, prod, min, max, avg, bit_and, bit_or, bit_xor };

/// An 8-bit form of floats, which share a scale. `fp8` is OCP's E4M3, PyTorch's `float8_e4m3fn`.
enum class Quantization : std::uint8_t { none, int8, fp8 };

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

struct DataTypeTraits {
  enum class Kind : std::uint8_t { integer, floating, boolean };

  std::string_view name = "unknown";
  DataType value{};
  std::uint8_t size = 1;
  Kind kind = Kind::integer;
};

/// Every operator is defined for integers.
struct ReduceTraits {
  std::string_view name = "unknown";
  Reduce value{};
  bool takes_floats = false;
  bool takes_bool = false;
};

/// How a collective uses its input or its output.
struct BufferTraits {
  enum class Use : std::uint8_t { never, always, on_root };

  Use use = Use::never;
  bool has_all_parts = false;  ///< It holds one part for each rank.
};

struct CollectiveTraits {
  constexpr bool has_root() const {
    return input.use == BufferTraits::Use::on_root || output.use == BufferTraits::Use::on_root;
  }
  /// Whether the data is one part for each rank. Otherwise an algorithm may slice it as it likes.
  constexpr bool has_parts() const { return input.has_all_parts || output.has_all_parts; }

  std::string_view name = "unknown";
  Collective value{};
  BufferTraits input{};
  BufferTraits output{};
  bool reduces = false;
  bool is_uneven = false;  ///< The parts may differ in size.
};

namespace detail {

inline constexpr DataTypeTraits data_type_table[] = {
    {"int8", DataType::int8, 1},
    {"int16", DataType::int16, 2},
    {"int32", DataType::int32, 4},
    {"int64", DataType::int64, 8},
    {"uint8", DataType::uint8, 1},
    {"uint16", DataType::uint16, 2},
    {"uint32", DataType::uint32, 4},
    {"uint64", DataType::uint64, 8},
    {"float16", DataType::float16, 2, DataTypeTraits::Kind::floating},
    {"bfloat16", DataType::bfloat16, 2, DataTypeTraits::Kind::floating},
    {"float32", DataType::float32, 4, DataTypeTraits::Kind::floating},
    {"float64", DataType::float64, 8, DataTypeTraits::Kind::floating},
    {"bool", DataType::boolean, 1, DataTypeTraits::Kind::boolean},
};

inline constexpr ReduceTraits reduce_table[] = {
    {"sum", Reduce::sum, true, true},        {"prod", Reduce::prod, true, true},
    {"min", Reduce::min, true, true},        {"max", Reduce::max, true, true},
    {"avg", Reduce::avg, true, false},       {"bit_and", Reduce::bit_and, false, true},
    {"bit_or", Reduce::bit_or, false, true}, {"bit_xor", Reduce::bit_xor, false, true},
};

namespace buffer_traits {
inline constexpr BufferTraits none{};
inline constexpr BufferTraits one{BufferTraits::Use::always};
inline constexpr BufferTraits all{BufferTraits::Use::always, true};
inline constexpr BufferTraits one_on_root{BufferTraits::Use::on_root};
inline constexpr BufferTraits all_on_root{BufferTraits::Use::on_root, true};

inline constexpr CollectiveTraits collective_table[] = {
    {"all_reduce", Collective::all_reduce, one, one, /*reduces=*/true},
    {"reduce", Collective::reduce, one, one_on_root, /*reduces=*/true},
    {"broadcast", Collective::broadcast, one_on_root, one},
    {"all_gather", Collective::all_gather, one, all},
    {"reduce_scatter", Collective::reduce_scatter, all, one, /*reduces=*/true},
    {"gather", Collective::gather, one, all_on_root},
    {"scatter", Collective::scatter, all_on_root, one},
    {"all_to_all", Collective::all_to_all, all, all},
    {"barrier", Collective::barrier, none, none},
    {"all_gather_v", Collective::all_gather_v, one, all, /*reduces=*/false, /*is_uneven=*/true},
    {"reduce_scatter_v", Collective::reduce_scatter_v, all, one, true, true},
    {"all_to_all_v", Collective::all_to_all_v, all, all, false, true},
    {"send", Collective::send, one, none},
    {"recv", Collective::recv, none, one},
};
}  // namespace buffer_traits
using buffer_traits::collective_table;

template <class Row, std::size_t size>
constexpr bool is_in_order(const Row (&table)[size]) {
  for (std::size_t index = 0; index < size; ++index) {
    if (static_cast<std::size_t>(table[index].value) != index) return false;
  }
  return true;
}
static_assert(is_in_order(data_type_table) && is_in_order(reduce_table) &&
              is_in_order(collective_table));

template <class Row>
inline constexpr Row unknown_row{};

// Values also come from casts and from other ranks, so one that has no row gets the default.
template <class Row, std::size_t size, class Enum>
constexpr const Row& row_of(const Row (&table)[size], Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < size ? table[index] : unknown_row<Row>;
}

}  // namespace detail

inline constexpr int data_type_count = std::size(detail::data_type_table);
inline constexpr int reduce_count = std::size(detail::reduce_table);
inline constexpr int collective_count = std::size(detail::collective_table);

constexpr const DataTypeTraits& traits_of(DataType type) {
  return detail::row_of(detail::data_type_table, type);
}
constexpr const ReduceTraits& traits_of(Reduce op) {
  return detail::row_of(detail::reduce_table, op);
}
constexpr const CollectiveTraits& traits_of(Collective collective) {
  return detail::row_of(detail::collective_table, collective);
}

/// The enumerator's name, except that `DataType::boolean` is "bool".
constexpr std::string_view to_string(DataType type) { return traits_of(type).name; }
constexpr std::string_view to_string(Reduce op) { return traits_of(op).name; }
constexpr std::string_view to_string(Collective collective) { return traits_of(collective).name; }

constexpr std::string_view to_string(Quantization format) {
  constexpr std::string_view names[] = {"none", "int8", "fp8"};
  const auto index = static_cast<std::size_t>(format);
  return index < std::size(names) ? names[index] : "unknown";
}

/// The inverses of `to_string`. An unknown name throws an error that lists the valid ones.
SHOAL_API DataType parse_data_type(std::string_view name);
SHOAL_API Reduce parse_reduce(std::string_view name);
SHOAL_API Collective parse_collective(std::string_view name);

constexpr std::size_t size_of(DataType type) { return traits_of(type).size; }
constexpr bool is_float(DataType type) {
  return traits_of(type).kind == DataTypeTraits::Kind::floating;
}
constexpr bool can_reduce(DataType type, Reduce op) {
  if (is_float(type)) return traits_of(op).takes_floats;
  return traits_of(type).kind != DataTypeTraits::Kind::boolean || traits_of(op).takes_bool;
}

// Not in `shoal` itself, where they would clash with a program's own functions of these names.
namespace detail {
constexpr bool reduces(Collective collective) { return traits_of(collective).reduces; }
constexpr bool is_uneven(Collective collective) { return traits_of(collective).is_uneven; }
constexpr bool has_root(Collective collective) { return traits_of(collective).has_root(); }
constexpr bool has_parts(Collective collective) { return traits_of(collective).has_parts(); }
constexpr bool is_point_to_point(Collective collective) {
  return collective == Collective::send || collective == Collective::recv;
}
}  // namespace detail

}  // namespace shoal
