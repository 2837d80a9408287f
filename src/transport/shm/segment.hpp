// The memory of a job: one sparse file, with a record and a region for each rank. Whatever a rank
// has written there stays readable after it has gone.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/cores.hpp"
#include "base/descriptor.hpp"
#include "base/doorbell.hpp"
#include "base/process.hpp"
#include "transport/shm/directory.hpp"
#include "transport/shm/region.hpp"
#include "transport/shm/teardown.hpp"

namespace shoal::detail {

enum class Life : std::uint8_t { absent, alive, left, died };

// All zeros at first. Its rank fills it in before the job starts.
struct RankRecord {
  alignas(128) Doorbell doorbell;
  alignas(128) Directory directory;
  std::uint64_t process;
  std::uint64_t heap_inode;
  int pid;
  // Held by a thread of the rank. The kernel marks it when that thread dies, which holds for
  // zombies, with forked children alive, and across PID namespaces.
  alignas(128) pthread_mutex_t lifeline;
  std::atomic<Life> life;
  std::atomic<bool> exiting;
  Cores cores;
  int threads;
  SharedTeardown teardown;
};

// A rank and an offset in its region.
using Address = std::uint64_t;
constexpr Address address_of(int rank, std::uint64_t offset) {
  return static_cast<std::uint64_t>(rank) << Region::offset_bits | offset;
}

// One process's view. Any thread may use it.
class Segment {
 public:
  static constexpr const char* file_name = "shoal-job";
  static Descriptor make_file(int ranks);
  // Ranks that are threads of one process share a view, and its descriptors.
  static std::shared_ptr<Segment> open(Descriptor file);
  explicit Segment(Descriptor file);

  int ranks() const { return static_cast<int>(regions_.size()); }
  RankRecord& record(int rank) const { return records_[rank]; }
  // Once the job has started: whether the rank shares this memory.
  bool is_here(int rank) const { return records_[rank].life != Life::absent; }
  Region& region(int rank) const { return *regions_[rank]; }
  std::byte* at(Address address) const {
    return regions_[address >> Region::offset_bits]->at(address % Region::bytes);
  }
  // Asks the kernel's mark, so it is too slow for the call path.
  Life life_of(int rank) const;

  // Each process's heap file, once all records are filled in and before any call is made.
  void open_heaps(std::vector<Descriptor> files);
  Region& heap(int rank) const { return *heaps_[rank]; }

 private:
  Descriptor file_;
  Mapping head_;
  RankRecord* records_;
  std::vector<std::unique_ptr<Region>> regions_;
  std::once_flag heaps_opened_;
  std::vector<Descriptor> heap_files_;
  std::map<std::uint64_t, Region> heaps_by_inode_;
  std::vector<Region*> heaps_;
};

// While it lives, its thread stands for a rank. Create and destroy it on that thread.
class Lifeline {
 public:
  explicit Lifeline(RankRecord& record);
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;
  ~Lifeline();

 private:
  RankRecord& record_;
  ExitHook exit_hook_;
};

}  // namespace shoal::detail
