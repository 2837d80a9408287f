#include "transport/shm/allocator.hpp"

#include <algorithm>
#include <new>
#include <optional>

#include "base/hash.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t kept_bytes = std::size_t{1} << 20;
// Groups that a peer never creates stay in the queue, and must not make a sweep ever longer.
constexpr std::size_t max_retries = 4096;

ControlBlock::Member& member_in(ControlBlock& control_block, int world_rank, int likely_place) {
  const auto members = control_block.members();
  if (members[likely_place].world_rank == world_rank) return members[likely_place];
  return *std::find_if(members.begin(), members.end(), [&](const ControlBlock::Member& each) {
    return each.world_rank == world_rank;
  });
}

}  // namespace

ShmAllocator::ShmAllocator(std::shared_ptr<Segment> segment, int rank)
    : segment_(std::move(segment)),
      rank_(rank),
      arena_(segment_->region(rank), segment_->file_end(), Region::Inheritance::shared, kept_bytes),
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
  ControlBlock& control_block =
      *(allocation.control_block = new (region.at(block.offset)) ControlBlock);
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
  // Pairs with `withdraw_messages`: a peer sees our post, or we see that its ports have gone.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return allocation;
}

Address ShmAllocator::allocate(GroupAllocation& allocation, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  return address_of(rank_, allocation.blocks.emplace_back(arena_.allocate(bytes)).offset);
}

ControlBlock* ShmAllocator::find(int world_rank, std::uint64_t id) const {
  Region& region = segment_->region(world_rank);
  const std::uint64_t offset = segment_->record(world_rank).directory.find(region, id);
  return offset == 0 ? nullptr : reinterpret_cast<ControlBlock*>(region.at(offset));
}

void ShmAllocator::retire(GroupAllocation allocation) {
  const std::lock_guard lock(mutex_);
  // Two for each one added, so that the queue shrinks even between sweeps.
  for (std::size_t turn = std::min<std::size_t>(2, retired_.size()); turn > 0; --turn) {
    retry_oldest();
  }
  try_to_free(std::move(allocation));
}

void ShmAllocator::sweep() {
  const std::lock_guard lock(mutex_);
  // Until the first group is opened, the job is still starting.
  if (!has_opened_) return;
  note_absences();
  for (std::size_t turn = retired_.size(), vain = 0; turn > 0 && vain < max_retries; --turn) {
    const std::size_t before = retired_.size();
    retry_oldest();
    if (retired_.size() == before) ++vain;
  }
}

void ShmAllocator::note_absences() {
  std::optional<std::vector<bool>> in_use;
  for (int rank = 0; rank < segment_->ranks(); ++rank) {
    Absence& absence = absence_[rank];
    // The other threads of a dying process may run, and write, a moment longer than its lifeline.
    if (absence == Absence::none) {
      if (segment_->liveness_of(rank) > Liveness::alive) absence = Absence::recent;
    } else if (absence == Absence::recent) {
      absence = Absence::long_ago;
    } else if (absence == Absence::long_ago) {
      if (!in_use) in_use = members_of_working_groups();
      if ((*in_use)[rank]) continue;
      // Its buffers may be most of the machine's memory, and last while any peer has their file.
      segment_->release_heap(rank_, rank);
      absence = Absence::heap_released;
    }
  }
}

// By rank in the job.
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

// Whether the rank is a peer that can still read our memory.
bool ShmAllocator::is_awaited(int world_rank) const {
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
  bool has_latecomer = false;
  for (ControlBlock::Member& member : control_block.members()) {
    if (!is_awaited(member.world_rank)) continue;
    if (!member.released) {
      if (ControlBlock* theirs = find(member.world_rank, control_block.id)) {
        member_in(*theirs, rank_, control_block.rank)
            .detached.store(true, std::memory_order_release);
        member.released = true;
      }
    }
    has_latecomer |= !member.released;
    is_read |= member.released && !member.detached.load(std::memory_order_acquire);
  }
  if (!is_read && !has_latecomer) {
    allocation.entry->id.store(0, std::memory_order_relaxed);
    for (const Arena::Block& block : allocation.blocks) arena_.free(block);
    return;
  }
  if (!is_read && allocation.blocks.size() > 1 && withdraw_messages(control_block)) {
    for (const Arena::Block& block : std::span(allocation.blocks).subspan(1)) arena_.free(block);
    allocation.blocks.resize(1);
  }
  retired_.push_back(std::move(allocation));
}

// Whether the members that have yet to create the group will read nothing but its post. What a
// finished call sent them must stay, but a first collective that failed has delivered nothing.
bool ShmAllocator::withdraw_messages(ControlBlock& control_block) const {
  const int first_kept_lane =
      control_block.failed() && control_block.call_log.finished() == 0 ? point_to_point_set : 0;
  const auto is_late = [&](const ControlBlock::Member& member) {
    return is_awaited(member.world_rank) && !member.released;
  };
  const auto is_open = [](Address port) { return port != 0; };
  bool has_channels = false;
  for (const ControlBlock::Member& member : control_block.members()) {
    has_channels |= std::ranges::any_of(member.ports, is_open);
    const auto ports = std::span(member.ports).subspan(first_kept_lane);
    if (is_late(member) && std::ranges::any_of(ports, is_open)) return false;
  }
  // With no channels, the addresses of its memory went to the members through another group.
  if (!has_channels) return false;
  for (ControlBlock::Member& member : control_block.members()) {
    if (is_late(member)) std::fill(member.ports.begin(), member.ports.end(), 0);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return std::ranges::none_of(control_block.members(), [&](const ControlBlock::Member& member) {
    return is_late(member) && find(member.world_rank, control_block.id) != nullptr;
  });
}

}  // namespace shoal::detail
