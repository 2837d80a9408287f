// The stand-in driver gives out addresses that the host cannot use, as a real one does.
#pragma once

#include <cstdint>

namespace shoal::test {

inline constexpr std::uintptr_t device_bit = std::uintptr_t{1} << 54;

// Where the bytes really are. An address of the host stays as it is.
template <class T>
T* behind(T* address) {
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(address) & ~device_bit);
}

}  // namespace shoal::test
