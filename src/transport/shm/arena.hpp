// A best-fit allocator of blocks in a shared-memory region.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "base/numa.hpp"
#include "transport/shm/region.hpp"

namespace shoal::detail {

// Adds a window to the region when none has room. For one thread at a time.
class Arena {
 public:
  struct Block {
    std::uint64_t offset;       // Never 0.
    std::size_t bytes;          // At least as many as were asked for.
    int node = Location::none;  // The NUMA node that was preferred for it.
  };

  // Up to `cache_bytes` of freed blocks keep their memory, so that reuse makes no system call.
  Arena(Region& region, std::atomic<std::uint64_t>& file_end, Region::Inheritance inheritance,
        std::size_t cache_bytes)
      : region_(region), file_end_(file_end), inheritance_(inheritance), max_cached_(cache_bytes) {}

  // The block is not zeroed. A power of two up to 64 KiB is aligned to its size in any process.
  // It lies on the calling thread's `preferred_node`, where the kernel grants that.
  Block allocate(std::size_t bytes);
  void free(Block block);
  // Caches a small block even beyond the limit, so that `trim` can release many in one system call.
  void free_later(Block block);
  void trim();

 private:
  // The unallocated ranges of some windows, with no memory behind them. Neighbours are merged.
  struct FreeList {
    void add(Block range);
    void remove(Block range);
    std::optional<Block> find(std::size_t bytes, std::size_t alignment) const;

    std::set<std::pair<std::size_t, std::uint64_t>> by_size;
    std::map<std::uint64_t, std::size_t> by_offset;
    std::size_t window_bytes = 0;
  };

  std::vector<Block>& cache_for(std::size_t bytes, int node);
  // Blocks of huge pages have windows of their own, which keeps them aligned.
  FreeList& free_list_for(std::size_t bytes) { return free_lists_[bytes >= huge_page_bytes]; }
  Block allocate_small(std::size_t bytes, int node);
  Block allocate_large(std::size_t bytes, int node);
  Block allocate_pages(std::size_t bytes, int node);
  Block grow(FreeList& list, std::size_t bytes);
  void release(Block block);
  void free(Block block, bool may_exceed_limit);

  Region& region_;
  std::atomic<std::uint64_t>& file_end_;
  Region::Inheritance inheritance_;
  std::size_t max_cached_;
  std::size_t cached_ = 0;  // The bytes of the cached blocks of a page or more.
  // By node, since ranks that are threads share a heap, and then by log2 of the size.
  std::map<int, std::array<std::vector<Block>, Region::position_bits>> cache_;
  bool has_preferred_ = false;
  std::array<FreeList, 2> free_lists_;
};

}  // namespace shoal::detail
