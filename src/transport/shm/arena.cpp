#include "transport/shm/arena.hpp"

#include <algorithm>
#include <bit>

#include "base/fail.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t smallest_bytes = 64;
constexpr std::size_t page_bytes = 4096;
constexpr std::size_t first_window_bytes = std::size_t{128} << 10;
constexpr std::size_t largest_deferred_bytes = std::size_t{32} << 10;
constexpr std::size_t max_alignment = std::size_t{64} << 10;

}  // namespace

void Arena::FreeList::add(Block range) {
  if (const auto next = by_offset.find(range.offset + range.bytes); next != by_offset.end()) {
    range.bytes += next->second;
    remove({next->first, next->second});
  }
  if (const auto next = by_offset.lower_bound(range.offset); next != by_offset.begin()) {
    const auto [offset, bytes] = *std::prev(next);
    if (offset + bytes == range.offset) {
      remove({offset, bytes});
      range = {offset, bytes + range.bytes};
    }
  }
  // In this order, a range that can be handed out is always in both, even if memory runs out.
  by_offset.emplace(range.offset, range.bytes);
  by_size.emplace(range.bytes, range.offset);
}

void Arena::FreeList::remove(Block range) {
  by_size.erase({range.bytes, range.offset});
  by_offset.erase(range.offset);
}

std::optional<Arena::Block> Arena::FreeList::find(std::size_t bytes, std::size_t alignment) const {
  // The best fit, or else the smallest range that has room wherever it starts.
  for (const std::size_t wanted : {bytes, bytes + alignment - page_bytes}) {
    const auto found = by_size.lower_bound({wanted, 0});
    if (found == by_size.end()) break;
    const auto [room, offset] = *found;
    if (round_up(offset, alignment) + bytes <= offset + room) return Block{offset, room};
  }
  return std::nullopt;
}

std::vector<Arena::Block>& Arena::cache_for(std::size_t bytes, int node) {
  return cache_[node].at(std::bit_width(bytes - 1));
}

Arena::Block Arena::allocate(std::size_t bytes) {
  const int node = preferred_node();
  if (bytes > page_bytes / 2) return allocate_large(bytes, node);
  return allocate_small(std::bit_ceil(std::max(bytes, smallest_bytes)), node);
}

Arena::Block Arena::allocate_large(std::size_t bytes, int node) {
  if (bytes > Region::max_window_bytes) {
    fail(ErrorCode::system, "cannot get {} bytes of shared memory: the limit is {}.", bytes,
         Region::max_window_bytes);
  }
  bytes = round_up(bytes, bytes >= huge_page_bytes ? huge_page_bytes : page_bytes);
  if (std::vector<Block>& cached = cache_for(bytes, node); !cached.empty()) {
    const Block block = cached.back();
    cached.pop_back();
    cached_ -= block.bytes;
    if (block.bytes >= bytes) return block;
    release(block);
  }
  return allocate_pages(bytes, node);
}

// Small blocks share pages, and such a page stays with its size class for good.
Arena::Block Arena::allocate_small(std::size_t bytes, int node) {
  std::vector<Block>& cached = cache_for(bytes, node);
  if (cached.empty()) {
    const Block page = allocate_large(page_bytes, node);
    for (std::size_t at = 0; at < page_bytes; at += bytes)
      cached.push_back({page.offset + at, bytes, node});
  }
  const Block block = cached.back();
  cached.pop_back();
  return block;
}

Arena::Block Arena::allocate_pages(std::size_t bytes, int node) {
  FreeList& list = free_list_for(bytes);
  const std::size_t alignment =
      std::has_single_bit(bytes) && bytes <= max_alignment ? bytes : page_bytes;
  const std::optional<Block> found = list.find(bytes, alignment);
  const Block range = found ? *found : grow(list, bytes);
  const std::uint64_t offset = round_up(range.offset, alignment);
  const std::uint64_t range_end = range.offset + range.bytes;
  list.remove(range);
  if (offset > range.offset) list.add({range.offset, offset - range.offset});
  if (offset + bytes < range_end) list.add({offset + bytes, range_end - offset - bytes});
  // A range keeps its policy when it is freed, so once any has one, each gets its own.
  has_preferred_ |= node != Location::none;
  if (has_preferred_) prefer_node(region_.at(offset), bytes, node);
  try {
    region_.commit(offset, bytes);
  } catch (...) {
    release({offset, bytes});
    throw;
  }
  return {offset, bytes, node};
}

// A region has few window slots, so windows grow geometrically. Large ones grow more slowly, since
// their unused part counts against resource limits.
Arena::Block Arena::grow(FreeList& list, std::size_t bytes) {
  const std::size_t growth = bytes >= huge_page_bytes ? list.window_bytes / 2 : list.window_bytes;
  const int window = region_.add_window(
      file_end_, bytes, std::max({bytes, growth, first_window_bytes}), inheritance_);
  const Block range{Region::start_of(window), region_.mapping(window).size()};
  list.window_bytes += range.bytes;
  list.add(range);
  return range;
}

void Arena::release(Block block) {
  region_.discard(block.offset, block.bytes);
  free_list_for(block.bytes).add(block);
}

void Arena::trim() {
  std::vector<Block> blocks;
  for (std::size_t bytes = largest_deferred_bytes; bytes >= page_bytes; bytes /= 2) {
    for (const auto& of_node : cache_) {
      std::vector<Block>& cached = cache_for(bytes, of_node.first);
      for (; cached_ > max_cached_ && !cached.empty(); cached.pop_back())
        cached_ -= blocks.emplace_back(cached.back()).bytes;
    }
  }
  std::ranges::sort(blocks, {}, &Block::offset);
  for (std::size_t next = 0; next < blocks.size();) {
    Block range = blocks[next++];
    while (next < blocks.size() && blocks[next].offset == range.offset + range.bytes)
      range.bytes += blocks[next++].bytes;
    region_.discard(range.offset, range.bytes);
    free_list_for(page_bytes).add(range);
  }
}

void Arena::free(Block block) { free(block, false); }

void Arena::free_later(Block block) { free(block, block.bytes <= largest_deferred_bytes); }

void Arena::free(Block block, bool may_exceed_limit) try {
  if (block.bytes < page_bytes) {
    cache_for(block.bytes, block.node).push_back(block);
  } else if (may_exceed_limit || cached_ + block.bytes <= max_cached_) {
    cache_for(block.bytes, block.node).push_back(block);
    cached_ += block.bytes;
  } else {
    release(block);
  }
} catch (const std::bad_alloc&) {
  // Destructors call this, so the block is leaked instead.
}

}  // namespace shoal::detail
