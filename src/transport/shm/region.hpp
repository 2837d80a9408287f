#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>

#include "base/descriptor.hpp"

namespace shoal::detail {

// A terabyte of a sparse file. It is mapped on first use, in windows that double in size, so that
// the addresses taken stay in proportion to the memory used. A block of 2^k bytes at a multiple of
// its size lies within one window, unless it starts at 0. Any thread may use it.
class Region {
 public:
  static constexpr int offset_bits = 40;
  static constexpr std::uint64_t bytes = std::uint64_t{1} << offset_bits;

  // The file must stay open.
  Region(int file, std::uint64_t start) : file_(file), start_(start) {}

  std::byte* at(std::uint64_t offset) {
    const int window = static_cast<int>(std::bit_width(offset >> first_window_bits));
    std::byte* data = windows_[window].load(std::memory_order_acquire);
    return (data != nullptr ? data : map(window)) + (offset - window_start(window));
  }
  std::optional<std::uint64_t> offset_of(const void* pointer) const;

  // Takes the memory now, so that a shortage is an error and not a signal later.
  void commit(std::uint64_t offset, std::size_t size) const;
  void discard(std::uint64_t offset, std::size_t size) const;

 private:
  static constexpr int first_window_bits = 25;
  static constexpr int window_count = offset_bits - first_window_bits + 1;
  static constexpr std::uint64_t window_start(int window) {
    return window == 0 ? 0 : std::uint64_t{1} << (first_window_bits + window - 1);
  }
  std::byte* map(int window);

  std::array<std::atomic<std::byte*>, window_count> windows_{};
  std::atomic<unsigned> mapped_{0};  // A bit for each window.
  int file_;
  std::uint64_t start_;
  std::mutex mutex_;
  std::array<Mapping, window_count> mappings_;
};

}  // namespace shoal::detail
