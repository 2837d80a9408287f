#pragma once

#include <cstddef>
#include <mutex>
#include <unordered_map>

#include "base/descriptor.hpp"
#include "base/process.hpp"
#include "transport/shm/arena.hpp"

namespace shoal::detail {

// The memory behind `shoal::allocate`: one file for each process, which its peers open when a job
// starts. It belongs to no job, since buffers may be older or live longer. Any thread may use it.
class Heap {
 public:
  // A forked child gets a heap of its own.
  static Heap& of_this_process();

  void* allocate(std::size_t bytes);
  void deallocate(void* memory);

  const Descriptor& file() const { return file_; }
  Region& region() { return region_; }

 private:
  explicit Heap(const Heap* inherited);

  const Heap* inherited_;
  ForkCheck fork_;
  Descriptor file_;
  Region region_;
  std::mutex mutex_;
  Arena arena_;
  std::unordered_map<void*, Arena::Block> live_;
};

}  // namespace shoal::detail
