// Allocates a rank's shared memory to its groups, and frees it once no peer can read it.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "transport/shm/arena.hpp"
#include "transport/shm/control_block.hpp"
#include "transport/shm/segment.hpp"

namespace shoal::detail {

// All the shared memory that a rank has taken for one group.
struct GroupAllocation {
  ControlBlock* control_block = nullptr;
  Directory::Entry* entry = nullptr;
  std::vector<Arena::Block> blocks;  // The first holds the control block.
};

// Owns one rank's region of the job's segment. Any thread may use it.
class ShmAllocator {
 public:
  ShmAllocator(std::shared_ptr<Segment> segment, int rank);

  Segment& segment() const { return *segment_; }
  int rank() const { return rank_; }

  // Publishes a control block for the group of the world ranks `members`, in which this is `rank`.
  GroupAllocation open(std::uint64_t id, std::span<const int> members, int rank,
                       std::string_view name);
  Address allocate(GroupAllocation& allocation, std::size_t bytes);
  // For memory that belongs to no group.
  Arena::Block allocate_block(std::size_t bytes);
  void free(Arena::Block block);
  // A peer's control block, or null until it has opened the group. The pointer stays valid until
  // this rank retires its own allocation for the group.
  ControlBlock* find(int world_rank, std::uint64_t id) const;

  // Never waits. Peers may still read the memory, so it is freed when all have retired the group or
  // gone. While a member has yet to create the group, only what it could need is kept.
  void retire(GroupAllocation allocation);
  // Frees the retired allocations that no peer needs any more, and returns their memory to the
  // system. Call it a few times a second.
  void sweep();

 private:
  // How long a rank has been gone. Each sweep advances this by at most one step.
  enum class Absence : std::uint8_t { none, recent, long_ago, heap_released };
  void note_absences();
  std::vector<bool> members_of_working_groups() const;
  bool may_still_read(int world_rank) const;
  void try_to_free(GroupAllocation allocation);
  bool withdraw_messages(ControlBlock& control_block) const;
  void retry_oldest();

  std::shared_ptr<Segment> segment_;
  int rank_;
  std::mutex mutex_;
  Arena arena_;
  bool has_opened_ = false;
  std::deque<GroupAllocation> retired_;
  std::vector<Absence> absence_;
};

}  // namespace shoal::detail
