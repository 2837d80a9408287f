// Puts memory on the NUMA node of the thread that takes it.
#pragma once

#include <cstddef>

#include "base/machine.hpp"

namespace shoal::detail {

// The node within which the calling thread is pinned. It is `Location::none` if there is none, if
// the host has only one, or if the user has given the thread a memory policy, as numactl does.
int preferred_node();

// Asks that the pages of a shared mapping that are yet to be committed come from the node, or from
// anywhere for `Location::none`. The kernel takes others if the node is full, and may refuse.
void prefer_node(std::byte* start, std::size_t bytes, int node);

}  // namespace shoal::detail
