// Buffers that the other ranks of a host can read directly, which saves a copy.
#pragma once

#include <cstddef>
#include <limits>
#include <new>
#include <vector>

#include "shoal/export.hpp"

namespace shoal {

/// Uninitialised memory, aligned to 64 bytes, for any communicator, present or future. Any thread
/// may call. As with `malloc`, a forked child gets a copy. `fork` makes that at once, so prefer
/// `posix_spawn` for running a program. Throws an `Error` with the code `system`, which names the
/// limit, if the machine refuses.
SHOAL_API void* allocate(std::size_t bytes);
/// Takes null, or a live pointer from `allocate`. Throws on any other.
SHOAL_API void deallocate(void* memory);

template <class T>
struct Allocator {
  using value_type = T;

  Allocator() = default;
  template <class U>
  Allocator(const Allocator<U>& /*other*/) {}

  T* allocate(std::size_t count) {
    if (count > std::numeric_limits<std::size_t>::max() / sizeof(T)) throw std::bad_alloc();
    return static_cast<T*>(shoal::allocate(count * sizeof(T)));
  }
  void deallocate(T* memory, std::size_t /*count*/) { shoal::deallocate(memory); }
  friend bool operator==(const Allocator& /*a*/, const Allocator& /*b*/) { return true; }
};

template <class T>
using Vector = std::vector<T, Allocator<T>>;

}  // namespace shoal
