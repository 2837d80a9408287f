// Buffers for the messages that do not go from or to the user's memory.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <memory>
#include <new>
#include <vector>

namespace shoal::detail::ucx {

// Shared, because a UCX request may outlive the channel that started it.
using Buffer = std::shared_ptr<std::byte>;

// Gives out the most recently used buffer first, since that is still in cache. It must outlive its
// buffers, and one lock must guard both.
class BufferPool {
 public:
  Buffer take(std::size_t bytes) {
    const std::size_t size = std::bit_ceil(std::max(bytes, static_cast<std::size_t>(alignment)));
    std::vector<Block>& spare = spare_.at(std::bit_width(size));
    Block block;
    if (spare.empty()) {
      block.reset(static_cast<std::byte*>(::operator new(size, alignment)));
    } else {
      block = std::move(spare.back());
      spare.pop_back();
      spare_bytes_ -= size;
    }
    return {block.release(), [this, size](std::byte* used) { give_back(Block(used), size); }};
  }

 private:
  static constexpr std::align_val_t alignment{64};
  static constexpr std::size_t max_spare_bytes = std::size_t{16} << 20;

  struct Free {
    void operator()(std::byte* block) const { ::operator delete(block, alignment); }
  };
  using Block = std::unique_ptr<std::byte, Free>;

  void give_back(Block block, std::size_t size) noexcept try {
    if (spare_bytes_ + size > max_spare_bytes) return;
    spare_.at(std::bit_width(size)).push_back(std::move(block));
    spare_bytes_ += size;
  } catch (const std::exception&) {
    // The block is freed instead.
  }

  std::array<std::vector<Block>, 32> spare_;
  std::size_t spare_bytes_ = 0;
};

}  // namespace shoal::detail::ucx
