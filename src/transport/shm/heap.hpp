// The memory behind `shoal::allocate`, which peers on the same host can map and read directly.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "support/descriptor.hpp"
#include "transport/shm/arena.hpp"
#include "transport/shm/heap_snapshot.hpp"

namespace shoal::detail {

// Each process has one heap file, which its peers open when a job starts. It belongs to no job,
// since buffers may be older than a job or outlive it. Any thread may use it.
class Heap {
 public:
  // The position of the region's window table in the file.
  static constexpr std::uint64_t table_start = 0;

  // A forked child gets a heap of its own, and private copies of its parent's buffers.
  static Heap& of_this_process();

  void* allocate(std::size_t bytes);
  static void deallocate(void* memory);

  const Descriptor& file() const { return file_; }
  Region& region() { return region_; }

  // While one of these exists, the snapshot made for a forked child is kept for a moment, so that a
  // burst of forks shares it. Its owner calls `sweep` a few times a second.
  class SnapshotCache {
   public:
    SnapshotCache();
    SnapshotCache(const SnapshotCache&) = delete;
    SnapshotCache& operator=(const SnapshotCache&) = delete;
    ~SnapshotCache();

    static void sweep();
  };

 private:
  Heap();
  static void before_fork();
  static void after_fork_in_parent();
  static void after_fork_in_child();
  static const int fork_handlers_error;

  Descriptor file_;
  std::atomic<std::uint64_t> file_end_{table_start + Region::table_bytes};
  Region region_;
  Arena arena_;
  LiveBlocks live_;
  HeapSnapshot snapshot_;
  Heap* older_ = nullptr;  // The next in the list of heaps inherited through forks.
};

}  // namespace shoal::detail
