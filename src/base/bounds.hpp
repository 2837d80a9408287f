// The largest job and the largest buffer that the library accepts.
#pragma once

#include <cstddef>

namespace shoal::detail {

inline constexpr int max_ranks = 65536;
// No machine has this many, and no product of a count and a type's size can overflow.
inline constexpr std::size_t max_elements = std::size_t{1} << 56;

}  // namespace shoal::detail
