#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "transport/shm/arena.hpp"

namespace shoal::detail {

// A map in shared memory from a group's id to the offset of a rank's post. That rank alone writes
// it, and peers read it with no lock. Each level is four times the last, and an id has one cache
// line in each, so nothing ever moves and removal leaves no trace.
class Directory {
 public:
  struct Entry {
    std::atomic<std::uint64_t> id;  // 0 for none.
    std::atomic<std::uint64_t> offset;
  };

  // Clear the entry's id to remove it, once no peer will look for it again.
  Entry& insert(Region& region, Arena& arena, std::uint64_t id, std::uint64_t offset);
  // 0 if absent.
  std::uint64_t find(Region& region, std::uint64_t id) const;
  std::vector<std::uint64_t> offsets(Region& region) const;

 private:
  std::array<std::atomic<std::uint64_t>, 10> levels_;
};

}  // namespace shoal::detail
