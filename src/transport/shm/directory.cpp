#include "transport/shm/directory.hpp"

#include <cstring>
#include <span>

#include "base/fail.hpp"

namespace shoal::detail {
namespace {

using Entry = Directory::Entry;
using Bucket = std::array<Entry, 4>;

constexpr std::size_t buckets_in(std::size_t level) { return std::size_t{64} << (2 * level); }

std::span<Bucket> table(Region& region, std::uint64_t offset, std::size_t level) {
  return {reinterpret_cast<Bucket*>(region.at(offset)), buckets_in(level)};
}

}  // namespace

Entry& Directory::insert(Region& region, Arena& arena, std::uint64_t id, std::uint64_t offset) {
  for (std::size_t level = 0; level < levels_.size(); ++level) {
    if (levels_[level].load(std::memory_order_relaxed) == 0) {
      const Arena::Block block = arena.allocate(buckets_in(level) * sizeof(Bucket));
      std::memset(region.at(block.offset), 0, block.bytes);
      levels_[level].store(block.offset, std::memory_order_release);
    }
    for (Entry& entry : table(region, levels_[level], level)[id % buckets_in(level)]) {
      if (entry.id.load(std::memory_order_relaxed) != 0) continue;
      entry.offset.store(offset, std::memory_order_relaxed);
      entry.id.store(id, std::memory_order_release);
      return entry;
    }
  }
  fail(ErrorCode::system, "cannot create a communicator: this rank has too many.");
}

std::uint64_t Directory::find(Region& region, std::uint64_t id) const {
  for (std::size_t level = 0; level < levels_.size(); ++level) {
    const std::uint64_t offset = levels_[level].load(std::memory_order_acquire);
    if (offset == 0) break;
    for (const Entry& entry : table(region, offset, level)[id % buckets_in(level)]) {
      if (entry.id.load(std::memory_order_acquire) == id) return entry.offset;
    }
  }
  return 0;
}

std::vector<std::uint64_t> Directory::offsets(Region& region) const {
  std::vector<std::uint64_t> offsets;
  for (std::size_t level = 0; level < levels_.size() && levels_[level] != 0; ++level) {
    for (const Bucket& bucket : table(region, levels_[level], level)) {
      for (const Entry& entry : bucket) {
        if (entry.id != 0) offsets.push_back(entry.offset);
      }
    }
  }
  return offsets;
}

}  // namespace shoal::detail
