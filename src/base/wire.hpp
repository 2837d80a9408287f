#pragma once

#include <cstdint>

namespace shoal::detail {

// Checked on joining. Raise it with any change that ranks must agree on: a layout in shared memory,
// a message, a schedule, a chunk size or a constant of the cost model.
inline constexpr std::uint32_t wire_version = 4;

}  // namespace shoal::detail
