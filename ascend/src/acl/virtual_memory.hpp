// Reserved addresses, and the physical memory that is mapped to them. Any thread may use these.
#pragma once

#include <cstddef>

#include "acl/stream.hpp"

namespace shoal::ascend {

// Refuses unless the bytes lie in one reservation. Returns their addresses.
AddressRange checked_reserved(const void* address, std::size_t bytes);

void map_memory(void* address, std::size_t bytes, std::size_t offset, aclrtDrvMemHandle handle);
// Whether the bytes are mapped to that memory, from that offset on.
bool is_mapped_to(const void* address, std::size_t bytes, std::size_t offset,
                  aclrtDrvMemHandle handle);
// Blocks while a stream's work may use the mapping.
void unmap_memory(void* address);

}  // namespace shoal::ascend
