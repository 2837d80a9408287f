// The largest job and the largest buffer that the library accepts.
#pragma once

#include <cstddef>

namespace shoal::detail {

inline constexpr int max_ranks = 65536;
// No machine holds this many, and a count times a type's size cannot overflow.
inline constexpr std::size_t max_elements = std::size_t{1} << 56;

}  // namespace shoal::detail
