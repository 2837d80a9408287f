#pragma once

#include <cstddef>
#include <string_view>

#include "shoal/chip.hpp"
#include "stream.hpp"

namespace shoal::ascend {

// Refuses a buffer that is null, or that runs past the end of the allocation in which it starts.
// Given a chip, it also refuses one that is not device memory: that of `device`, if that is one.
Extent checked_buffer(std::string_view name, const void* data, std::size_t bytes,
                      const Chip* chip = nullptr, int device = Backend::host);

// Of what the program freed while streams still used it.
void release_freed_memory();

}  // namespace shoal::ascend
