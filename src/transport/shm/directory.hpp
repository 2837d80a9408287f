// A map in shared memory from a group's id to the offset of one rank's control block.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

#include "transport/shm/arena.hpp"

namespace shoal::detail {

// Only that rank writes it, and peers read it with no lock. Each level is a hash table four times
// the size of the last, in which an id maps to one cache line. So entries never move, and removal
// needs no tombstone.
class Directory {
 public:
  struct Entry {
    std::atomic<std::uint64_t> id;  // 0 for none.
    std::atomic<std::uint64_t> offset;
  };

  // Clear the entry's id to remove it, once no peer will look for it again.
  Entry& insert(Region& region, Arena& arena, std::uint64_t id, std::uint64_t offset);
  // Returns 0 if the id is absent.
  std::uint64_t find(Region& region, std::uint64_t id) const;
  std::vector<std::uint64_t> offsets(Region& region) const;

 private:
  std::array<std::atomic<std::uint64_t>, 10> levels_;
};

}  // namespace shoal::detail
