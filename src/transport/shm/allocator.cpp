#include "transport/shm/allocator.hpp"

#include <algorithm>
#include <new>
#include <optional>

#include "base/hash.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t arena_cache_bytes = std::size_t{1} << 20;
// A group that a peer never creates stays in `retired_`, and such groups must not slow a sweep.
constexpr std::size_t max_retries = 4096;

ControlBlock::Member& member_in(ControlBlock& control_block, int world_rank, int likely_index) {
  const auto members = control_block.members();
  if (members[likely_index].world_rank == world_rank) return members[likely_index];
  return *std::ranges::find(members, world_rank, &ControlBlock::Member::world_rank);
}

}  // namespace

ShmAllocator::ShmAllocator(std::shared_ptr<Segment> segment, int rank)
    : segment_(std::move(segment)),
      rank_(rank),
      arena_(segment_->region(rank), segment_->file_end(), Region::Inheritance::shared,
             arena_cache_bytes),
      absence_(segment_->ranks()) {}

GroupAllocation ShmAllocator::open(std::uint64_t id, std::span<const int> members, int rank,
                                   std::string_view name) {
  Region& region = segment_->region(rank_);
  GroupAllocation allocation;
  allocation.blocks.reserve(members.size() + 1);
  const std::lock_guard lock(mutex_);
  has_opened_ = true;
  const Arena::Block block = arena_.allocate(ControlBlock::bytes_for(members.size()));
  allocation.blocks.push_back(block);
  allocation.control_block = new (region.at(block.offset)) ControlBlock;
  ControlBlock& control_block = *allocation.control_block;
  control_block.id = id;
  control_block.size = static_cast<int>(members.size());
  control_block.rank = rank;
  control_block.name.at(name.copy(control_block.name.data(), control_block.name.size() - 1)) = '\0';
  Hash order;
  for (std::size_t i = 0; i < members.size(); ++i) {
    new (&control_block.members()[i]) ControlBlock::Member{.world_rank = members[i]};
    order.add(members[i]);
  }
  control_block.order = order.value();
  try {
    allocation.entry = &segment_->record(rank_).directory.insert(region, arena_, id, block.offset);
  } catch (...) {
    arena_.free(block);
    throw;
  }
  // Pairs with `withdraw_messages`: a peer sees our control block, or we see its FIFOs withdrawn.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return allocation;
}

Address ShmAllocator::allocate(GroupAllocation& allocation, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  return address_of(rank_, allocation.blocks.emplace_back(arena_.allocate(bytes)).offset);
}

Arena::Block ShmAllocator::allocate_block(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  return arena_.allocate(bytes);
}

void ShmAllocator::free(Arena::Block block) {
  const std::lock_guard lock(mutex_);
  arena_.free(block);
}

ControlBlock* ShmAllocator::find(int world_rank, std::uint64_t id) const {
  Region& region = segment_->region(world_rank);
  const std::uint64_t offset = segment_->record(world_rank).directory.find(region, id);
  return offset == 0 ? nullptr : reinterpret_cast<ControlBlock*>(region.at(offset));
}

void ShmAllocator::retire(GroupAllocation allocation) {
  const std::lock_guard lock(mutex_);
  // Retry two for each one added, so that the queue shrinks even between sweeps.
  for (std::size_t left = std::min<std::size_t>(2, retired_.size()); left > 0; --left) {
    retry_oldest();
  }
  try_to_free(std::move(allocation));
}

void ShmAllocator::sweep() {
  const std::lock_guard lock(mutex_);
  // Until the first group is opened, the job is still starting.
  if (!has_opened_) return;
  note_absences();
  for (std::size_t left = retired_.size(), failures = 0; left > 0 && failures < max_retries;
       --left) {
    const std::size_t before = retired_.size();
    retry_oldest();
    if (retired_.size() == before) ++failures;
  }
  arena_.trim();
}

void ShmAllocator::note_absences() {
  std::optional<std::vector<bool>> in_use;
  for (int rank = 0; rank < segment_->ranks(); ++rank) {
    Absence& absence = absence_[rank];
    // A dying process's other threads may still write for a moment after its liveness lock is gone.
    if (absence == Absence::none) {
      if (segment_->liveness_of(rank) > Liveness::alive) absence = Absence::recent;
    } else if (absence == Absence::recent) {
      absence = Absence::long_ago;
    } else if (absence == Absence::long_ago) {
      if (!in_use) in_use = members_of_working_groups();
      if ((*in_use)[rank]) continue;
      // The rank's heap may be most of the machine's memory, and lasts while a peer has it open.
      segment_->release_heap(rank_, rank);
      absence = Absence::heap_released;
    }
  }
}

// Indexed by world rank.
std::vector<bool> ShmAllocator::members_of_working_groups() const {
  std::vector<bool> is_member(segment_->ranks());
  Region& region = segment_->region(rank_);
  for (const std::uint64_t offset : segment_->record(rank_).directory.offsets(region)) {
    const ControlBlock& control_block = *reinterpret_cast<const ControlBlock*>(region.at(offset));
    if (control_block.retired || control_block.failed()) continue;
    for (const ControlBlock::Member& member : control_block.members())
      is_member[member.world_rank] = true;
  }
  return is_member;
}

bool ShmAllocator::may_still_read(int world_rank) const {
  return world_rank != rank_ && absence_[world_rank] < Absence::long_ago &&
         segment_->is_here(world_rank);
}

void ShmAllocator::retry_oldest() {
  GroupAllocation oldest = std::move(retired_.front());
  retired_.pop_front();
  try_to_free(std::move(oldest));
}

void ShmAllocator::try_to_free(GroupAllocation allocation) {
  ControlBlock& control_block = *allocation.control_block;
  bool is_read = false;
  bool has_late_member = false;
  for (ControlBlock::Member& member : control_block.members()) {
    if (!may_still_read(member.world_rank)) continue;
    if (!member.released) {
      if (ControlBlock* theirs = find(member.world_rank, control_block.id)) {
        member_in(*theirs, rank_, control_block.rank)
            .detached.store(true, std::memory_order_release);
        member.released = true;
      }
    }
    has_late_member |= !member.released;
    is_read |= member.released && !member.detached.load(std::memory_order_acquire);
  }
  if (!is_read && !has_late_member) {
    allocation.entry->id.store(0, std::memory_order_relaxed);
    for (const Arena::Block& block : allocation.blocks) arena_.free_later(block);
    return;
  }
  if (!is_read && allocation.blocks.size() > 1 && withdraw_messages(control_block)) {
    for (const Arena::Block& block : std::span(allocation.blocks).subspan(1)) arena_.free(block);
    allocation.blocks.resize(1);
  }
  retired_.push_back(std::move(allocation));
}

// Tries to unpublish the FIFOs to members that have yet to create the group, and returns whether
// those members will read only the control block. What a finished call sent them must stay, but a
// first collective that failed has delivered nothing.
bool ShmAllocator::withdraw_messages(ControlBlock& control_block) const {
  const int first_kept_set =
      control_block.failed() && control_block.call_log.finished() == 0 ? point_to_point_set : 0;
  const auto is_late = [&](const ControlBlock::Member& member) {
    return may_still_read(member.world_rank) && !member.released;
  };
  const auto is_open = [](Address fifo) { return fifo != 0; };
  bool has_channels = false;
  for (const ControlBlock::Member& member : control_block.members()) {
    has_channels |= std::ranges::any_of(member.fifos, is_open);
    const auto fifos = std::span(member.fifos).subspan(first_kept_set);
    if (is_late(member) && std::ranges::any_of(fifos, is_open)) return false;
  }
  // A group with no channels sent its memory's addresses through another group, so that must stay.
  if (!has_channels) return false;
  for (ControlBlock::Member& member : control_block.members()) {
    if (is_late(member)) std::fill(member.fifos.begin(), member.fifos.end(), 0);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return std::ranges::none_of(control_block.members(), [&](const ControlBlock::Member& member) {
    return is_late(member) && find(member.world_rank, control_block.id) != nullptr;
  });
}

}  // namespace shoal::detail
