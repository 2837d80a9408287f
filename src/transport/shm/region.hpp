// Shared memory that grows on demand. One owner adds windows of a file, and any process maps each
// on first use, so the file's size and the address space taken stay in proportion to what is used.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "base/mapping.hpp"

namespace shoal::detail {

// An offset holds a window's number, from 1, and a position in that window. Any thread may use a
// region, but only one at a time may add to it.
class Region {
 public:
  static constexpr int position_bits = 40;
  static constexpr int offset_bits = position_bits + 6;
  static constexpr int window_slots = 1 << (offset_bits - position_bits);
  static constexpr std::uint64_t max_window_bytes = std::uint64_t{1} << (position_bits - 1);

  // Where a window lies in the file. A table of these in the file tells the other processes.
  struct WindowSpan {
    std::uint64_t start;
    std::uint64_t bytes;
  };
  static constexpr std::size_t table_bytes = window_slots * sizeof(WindowSpan);

  static constexpr int window_of(std::uint64_t offset) {
    return static_cast<int>(offset >> position_bits);
  }
  static constexpr std::uint64_t position_of(std::uint64_t offset) {
    return offset % (std::uint64_t{1} << position_bits);
  }
  static constexpr std::uint64_t start_of(int window) {
    return static_cast<std::uint64_t>(window) << position_bits;
  }

  // The file must stay open.
  Region(int file, std::uint64_t table_start) : file_(file), table_start_(table_start) {}

  std::byte* at(std::uint64_t offset) {
    std::byte* data = data_[window_of(offset)].load(std::memory_order_acquire);
    return (data != nullptr ? data : map(window_of(offset))) + position_of(offset);
  }
  // Whether these bytes are safe to read. For a reader whose size may be stale.
  bool holds(std::uint64_t offset, std::size_t bytes);
  // A reader drops its mappings, so that the kernel can free the memory. From then on `at` throws,
  // and earlier pointers lead to zeros.
  void detach();

  // Only the owner calls the rest.
  enum class Inheritance : std::uint8_t { shared, none };
  // Adds a window of `wanted` bytes, or as few as `needed` under a resource limit, and returns its
  // number. The window starts at `file_end`, which all the regions of a file share.
  int add_window(std::atomic<std::uint64_t>& file_end, std::size_t needed, std::size_t wanted,
                 Inheritance inheritance);
  int window_count() const { return count_.load(std::memory_order_acquire); }
  const Mapping& mapping(int window) const { return windows_[window]->mapping; }
  std::optional<std::uint64_t> offset_of(const void* pointer) const;

  // Backs the range with memory now, so that a shortage is an error and not a later SIGBUS.
  void commit(std::uint64_t offset, std::size_t bytes) const;
  void discard(std::uint64_t offset, std::size_t bytes) const;
  // Reads from the file, with no need of a mapping.
  bool read(std::uint64_t offset, std::size_t bytes, std::byte* into) const;

 private:
  struct Window {
    Mapping mapping;
    std::uint64_t start;
  };
  std::byte* map(int window);
  std::uint64_t place_in_file(std::uint64_t offset) const {
    return windows_[window_of(offset)]->start + position_of(offset);
  }

  std::array<std::atomic<std::byte*>, window_slots> data_{};
  std::atomic<int> count_{0};
  int file_;
  std::uint64_t table_start_;
  std::mutex mutex_;
  std::array<std::unique_ptr<Window>, window_slots> windows_;
};

}  // namespace shoal::detail
