// Buffers that the other ranks of a host can read directly, which saves a copy.
#pragma once

#include <cstddef>
#include <limits>
#include <new>
#include <vector>

#include "shoal/export.hpp"

namespace shoal {

/// Returns uninitialised memory, aligned to 64 bytes, for use with any communicator, present or
/// future. Any thread may call it, and it never waits for a peer. If the OS refuses, it throws an
/// `Error` with the code `system` that names the limit.
///
/// As with `malloc`, a forked child gets a copy. `fork` makes that copy at once, so prefer
/// `posix_spawn` for running a program.
SHOAL_API void* allocate(std::size_t bytes);
/// Frees memory that no unfinished call uses. Any thread may call it. It takes null or a live
/// pointer from `allocate`, and throws on any other.
SHOAL_API void deallocate(void* memory);

/// A standard allocator on top of `allocate`.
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
