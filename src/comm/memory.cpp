#include "shoal/memory.hpp"

#include "transport/shm/heap.hpp"

namespace shoal {

void* allocate(std::size_t bytes) { return detail::Heap::of_this_process().allocate(bytes); }

void deallocate(void* memory) { detail::Heap::deallocate(memory); }

}  // namespace shoal
