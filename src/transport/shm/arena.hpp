#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "transport/shm/region.hpp"

namespace shoal::detail {

// Hands out a region in powers of two. That wastes only addresses: the file is sparse, and a block
// has memory just for the bytes asked for. For one thread at a time.
class Arena {
 public:
  struct Block {
    std::uint64_t offset;  // Never 0.
    std::size_t bytes;     // At least as many as were asked for.
  };

  // Up to `kept_bytes` of freed blocks keep their memory, so that reuse makes no system call.
  Arena(Region& region, std::size_t kept_bytes) : region_(region), room_to_keep_(kept_bytes) {}

  // The contents are arbitrary.
  Block allocate(std::size_t bytes);
  void free(Block block);

 private:
  struct Class {
    std::vector<Block> kept;
    std::vector<std::uint64_t> empty;
  };
  Class& class_of(std::size_t bytes) { return classes_.at(std::bit_width(bytes - 1)); }
  Block allocate_small(std::size_t bytes);

  Region& region_;
  std::size_t room_to_keep_;
  std::uint64_t end_ = 1;
  std::array<Class, Region::offset_bits + 1> classes_;
};

}  // namespace shoal::detail
