// How a call between hosts is cut into messages.
#pragma once

#include <cstddef>

#include "select/topology.hpp"

namespace shoal::detail {

// Between hosts a message costs a system call, so chunks are larger, unless the link is so slow
// that they would take long to fill a pipeline. A handshake for each makes them larger still.
std::size_t network_chunk_bytes(const Topology& topology);

// The kernel sends in packets of a little under 64 KiB, and each costs microseconds however short
// it is. So a message of a power of two would end in a packet of a few bytes, and this much does
// not.
constexpr std::size_t fit_to_packets(std::size_t chunk) { return (chunk - chunk / 128) / 64 * 64; }

// Between hosts, this many passes of a schedule are under way at once. So a link stays busy while a
// rank waits or reduces, and the stages of a hierarchy overlap.
inline constexpr int passes_in_flight = 4;

}  // namespace shoal::detail
