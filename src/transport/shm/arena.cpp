#include "transport/shm/arena.hpp"

#include <algorithm>

#include "base/fail.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t smallest_bytes = 64;
constexpr std::size_t page_bytes = 4096;

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return (value + unit - 1) & ~(unit - 1);
}

}  // namespace

Arena::Block Arena::allocate(std::size_t bytes) {
  if (bytes <= page_bytes / 2)
    return allocate_small(std::bit_ceil(std::max(bytes, smallest_bytes)));
  if (bytes > Region::bytes / 2) {
    fail(ErrorCode::system, "cannot get {} bytes of shared memory: the limit is {}.", bytes,
         Region::bytes / 2);
  }
  bytes = round_up(bytes, bytes >= huge_page_bytes ? huge_page_bytes : page_bytes);
  Class& own = class_of(bytes);
  Block block{0, 0};
  if (!own.kept.empty()) {
    block = own.kept.back();
    own.kept.pop_back();
    room_to_keep_ += block.bytes;
    if (block.bytes >= bytes) return block;
  } else if (!own.empty.empty()) {
    block.offset = own.empty.back();
    own.empty.pop_back();
  } else {
    const std::uint64_t span = std::bit_ceil(bytes);
    block.offset = round_up(end_, span);
    if (block.offset + span > Region::bytes) {
      fail(ErrorCode::system, "cannot get {} bytes of shared memory: its addresses are used up.",
           bytes);
    }
    end_ = block.offset + span;
  }
  try {
    region_.at(block.offset);
    region_.commit(block.offset, bytes);
  } catch (const Error&) {
    region_.discard(block.offset, bytes);
    own.empty.push_back(block.offset);
    throw;
  }
  return {block.offset, bytes};
}

// Small blocks share pages, which stay with their class.
Arena::Block Arena::allocate_small(std::size_t bytes) {
  std::vector<Block>& kept = class_of(bytes).kept;
  if (kept.empty()) {
    const Block page = allocate(page_bytes);
    for (std::size_t at = 0; at < page_bytes; at += bytes)
      kept.push_back({page.offset + at, bytes});
  }
  const Block block = kept.back();
  kept.pop_back();
  return block;
}

void Arena::free(Block block) try {
  Class& own = class_of(block.bytes);
  if (block.bytes < page_bytes) {
    own.kept.push_back(block);
  } else if (block.bytes <= room_to_keep_) {
    own.kept.push_back(block);
    room_to_keep_ -= block.bytes;
  } else {
    region_.discard(block.offset, block.bytes);
    own.empty.push_back(block.offset);
  }
} catch (const std::bad_alloc&) {
  // Destructors call this, so the block is given up instead.
}

}  // namespace shoal::detail
