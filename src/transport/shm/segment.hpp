// The shared memory of a job on one host: one file, with a record and a growing region for each
// rank. Whatever a rank has written there stays readable after it has gone.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/cores.hpp"
#include "base/doorbell.hpp"
#include "base/machine.hpp"
#include "base/mapping.hpp"
#include "base/process.hpp"
#include "support/descriptor.hpp"
#include "transport/shm/directory.hpp"
#include "transport/shm/region.hpp"
#include "transport/shm/teardown.hpp"

namespace shoal::detail {

enum class Liveness : std::uint8_t { absent, alive, left, died };

// A rank as `shoal status` shows it. One that is `silent` has not answered in time, and one that is
// `unreachable` has been given up for dead.
enum class RankState : std::uint8_t { silent, starting, running, stopped, left, died, unreachable };

// What this host knows of a rank on another. See `StatusRelay`.
struct RemoteStatus {
  std::atomic<int> host;  // From 1. It is 0 until a job that spans hosts has started.
  std::atomic<bool> is_wanted;
  std::atomic<RankState> end;          // `silent` until a local rank has seen this one go.
  std::atomic<std::uint64_t> answer;   // The `Address` of a 64-bit length, and that many bytes.
  std::atomic<std::uint64_t> answers;  // How many have come.
};

// All zeros at first. Its rank fills it in before the job starts.
struct RankRecord {
  alignas(128) Doorbell doorbell;
  alignas(128) Directory directory;
  std::uint64_t process;
  std::uint64_t heap_inode;
  int pid;
  // Which of its two liveness locks the rank could take: see `LivenessLock`.
  bool has_file_lock;
  bool has_mutex;
  std::atomic<bool> has_status_requests;
  alignas(128) pthread_mutex_t liveness_lock;
  std::atomic<std::uint64_t> lock_tested_at;  // When a peer last tested the file lock.
  std::atomic<Liveness> liveness;
  std::atomic<bool> exiting;
  Cores cores;
  Binding binding;
  int threads;
  SharedTeardown teardown;
  RemoteStatus remote_status;
};

// A location in the segment that is valid in every process: a rank, and an offset in its region.
using Address = std::uint64_t;
constexpr Address address_of(int rank, std::uint64_t offset) {
  return static_cast<std::uint64_t>(rank) << Region::offset_bits | offset;
}

// One process's view of the segment. Any thread may use it.
class Segment {
 public:
  static constexpr const char* file_name = "shoal-job";
  static Descriptor make_file(int ranks);
  // Ranks that are threads of one process share a view, and its descriptors.
  static std::shared_ptr<Segment> open(Descriptor file);
  explicit Segment(Descriptor file);

  int ranks() const { return static_cast<int>(regions_.size()); }
  RankRecord& record(int rank) const { return records_[rank]; }
  // Whether the rank shares this segment. Valid once the job has started.
  bool is_here(int rank) const { return records_[rank].liveness != Liveness::absent; }
  Region& region(int rank) const { return *regions_[rank]; }
  std::byte* at(Address address) const {
    return regions_[address >> Region::offset_bits]->at(address % address_of(1, 0));
  }
  // The file position at which the next window of any region will start.
  std::atomic<std::uint64_t>& file_end() const;
  // Asks the kernel, so it is too slow for the call path.
  Liveness liveness_of(int rank) const;
  // Locks the rank's byte of the file until this view is destroyed or its process ends. False if
  // this system cannot.
  bool lock_for(int rank);

  // Takes each process's heap file. Call it after all records are filled in, and before any call.
  void open_heaps(std::vector<Descriptor> files);
  Region& heap(int rank) const { return heaps_[rank]->region; }
  // Declares that `reader`, a rank of this process, will never again read the heap of `owner`, a
  // rank that has gone. Once that holds for all such pairs, this process closes the heap.
  void release_heap(int reader, int owner);

 private:
  struct PeerHeap {
    explicit PeerHeap(Descriptor heap_file);

    Descriptor file;
    Region region;
    std::size_t ranks = 0;
    std::size_t releases = 0;
  };

  Descriptor file_;
  Mapping head_;
  RankRecord* records_;
  std::vector<std::unique_ptr<Region>> regions_;
  std::mutex mutex_;
  std::optional<UninheritedDescriptor> lock_file_;
  std::map<std::uint64_t, PeerHeap> heaps_by_inode_;
  std::vector<PeerHeap*> heaps_;
};

// Lets peers notice a rank's death. One thread, which outlives its calls, makes and destroys this.
//
// The rank holds a lock on the job's file, which the kernel drops when the process ends. That works
// in sandboxes too, but happens only after the process's memory has been freed, which can take
// seconds. So the thread also holds a robust mutex, which the kernel marks at once where it has
// set_robust_list. Both work for zombies, with forked children alive, and across PID namespaces.
class LivenessLock {
 public:
  LivenessLock(Segment& segment, int rank);
  ~LivenessLock();

 private:
  RankRecord& record_;
  ExitHook exit_hook_;
};

}  // namespace shoal::detail
