// How a call between hosts is cut into messages.
#pragma once

#include <cstddef>

#include "select/topology.hpp"

namespace shoal::detail {

// Between hosts a message costs a system call, so chunks are larger, unless the link is so slow
// that they would take long to fill a pipeline.
std::size_t network_chunk_bytes(const Topology& topology);

// Between hosts, this many passes of a schedule are under way at once. So a link stays busy while a
// rank waits or reduces, and the stages of a hierarchy overlap.
inline constexpr int passes_in_flight = 4;

}  // namespace shoal::detail
