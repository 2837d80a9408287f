#include "transport/shm/station.hpp"

#include <algorithm>
#include <new>

#include "base/hash.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t kept_bytes = std::size_t{1} << 20;

Post::Member& member_in(Post& post, int world_rank, int likely_place) {
  const auto members = post.members();
  if (members[likely_place].world_rank == world_rank) return members[likely_place];
  return *std::find_if(members.begin(), members.end(),
                       [&](const Post::Member& each) { return each.world_rank == world_rank; });
}

}  // namespace

Station::Station(std::shared_ptr<Segment> segment, int rank)
    : segment_(std::move(segment)),
      rank_(rank),
      arena_(segment_->region(rank), kept_bytes),
      absence_(segment_->ranks()) {}

Holdings Station::open(std::uint64_t id, std::span<const int> members, int rank,
                       std::string_view name) {
  Region& region = segment_->region(rank_);
  Holdings holdings;
  holdings.blocks.reserve(members.size() + 1);
  const std::lock_guard lock(mutex_);
  const Arena::Block block = arena_.allocate(Post::bytes_for(members.size()));
  holdings.blocks.push_back(block);
  Post& post = *(holdings.post = new (region.at(block.offset)) Post);
  post.id = id;
  post.size = static_cast<int>(members.size());
  post.rank = rank;
  post.name.at(name.copy(post.name.data(), post.name.size() - 1)) = '\0';
  Hash order;
  for (std::size_t i = 0; i < members.size(); ++i) {
    new (&post.members()[i]) Post::Member{.world_rank = members[i]};
    order.add(members[i]);
  }
  post.order = order.value();
  holdings.entry = &segment_->record(rank_).directory.insert(region, arena_, id, block.offset);
  return holdings;
}

Address Station::allocate(Holdings& holdings, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  return address_of(rank_, holdings.blocks.emplace_back(arena_.allocate(bytes)).offset);
}

Post* Station::find(int world_rank, std::uint64_t id) const {
  Region& region = segment_->region(world_rank);
  const std::uint64_t offset = segment_->record(world_rank).directory.find(region, id);
  return offset == 0 ? nullptr : reinterpret_cast<Post*>(region.at(offset));
}

void Station::retire(Holdings holdings) {
  const std::lock_guard lock(mutex_);
  // Two for each one added, so that the queue shrinks even between sweeps.
  for (std::size_t turn = std::min<std::size_t>(2, retired_.size()); turn > 0; --turn) {
    retry_oldest();
  }
  try_to_free(std::move(holdings));
}

void Station::sweep() {
  std::unique_lock lock(mutex_);
  if (retired_.empty()) return;
  for (int rank = 0; rank < segment_->ranks(); ++rank) {
    // The other threads of a dying process may run, and write, a moment longer than its lifeline.
    if (absence_[rank] != Absence::none) {
      absence_[rank] = Absence::long_ago;
    } else if (segment_->life_of(rank) > Life::alive) {
      absence_[rank] = Absence::recent;
    }
  }
  for (std::size_t turn = retired_.size(); turn > 0; --turn) retry_oldest();
}

void Station::retry_oldest() {
  Holdings oldest = std::move(retired_.front());
  retired_.pop_front();
  try_to_free(std::move(oldest));
}

void Station::try_to_free(Holdings holdings) {
  Post& post = *holdings.post;
  bool needed = false;
  for (Post::Member& member : post.members()) {
    if (member.world_rank == rank_ || absence_[member.world_rank] == Absence::long_ago) continue;
    if (!segment_->is_here(member.world_rank)) continue;
    if (!member.released) {
      if (Post* theirs = find(member.world_rank, post.id)) {
        member_in(*theirs, rank_, post.rank).detached.store(true, std::memory_order_release);
        member.released = true;
      }
    }
    needed |= !member.released || !member.detached.load(std::memory_order_acquire);
  }
  if (needed) return retired_.push_back(std::move(holdings));
  holdings.entry->id.store(0, std::memory_order_relaxed);
  for (const Arena::Block& block : holdings.blocks) arena_.free(block);
}

}  // namespace shoal::detail
