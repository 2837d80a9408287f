// The version of the protocol between ranks, and the conversion of plain values to and from bytes.
#pragma once

#include <cstdint>
#include <string_view>

namespace shoal::detail {

// Ranks compare it when they join. Raise it with any change that they must agree on: a layout in
// shared memory, a message, a schedule, a chunk size or a constant of the cost model.
inline constexpr std::uint32_t wire_version = 9;

// `T` must have no padding.
template <class T>
std::string_view bytes_in(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// The inverse of `bytes_in`. It ignores extra bytes, and takes missing ones from `T{}`.
template <class T>
T from_bytes(std::string_view bytes) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

}  // namespace shoal::detail
