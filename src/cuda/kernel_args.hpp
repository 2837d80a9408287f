// The description of one kernel launch. It is passed by value as the kernel's argument, so a launch
// needs no separate copy to the device.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shoal/types.hpp"

namespace shoal::detail::gpu {

// Bounds the arguments' size: one work item of an all-reduce names two buffers of every rank.
inline constexpr int max_kernel_ranks = 64;

// Work items run in any order. Within an item, a position is read in all sources before it is
// written in any destination, so a destination may be one of the sources.
struct WorkItem {
  enum class Kind : std::uint8_t {
    copy,    // One source to every destination.
    reduce,  // As `ReduceKernel`, with the number of sources as the divisor.
    swap,    // Two sources, each to the destination in the same position.
  };

  std::uint64_t bytes;
  Kind kind;
  std::uint8_t first;  // Its index in `pointers`, where the sources precede the destinations.
  std::uint8_t sources;
  std::uint8_t destinations;
  bool aligned;  // All its pointers are multiples of `pack_bytes`.
};

// A kernel does nothing if `word`, in device memory, holds `value` when it starts.
struct Cancellation {
  const std::uint32_t* word = nullptr;
  std::uint32_t value = 0;
};

// Either all the items reduce, or none does.
struct KernelArgs {
  static constexpr int max_items = 64;
  static constexpr int max_pointers = 2 * max_kernel_ranks;

  DataType type;
  Reduce op;
  int item_count;
  int pointer_count;
  WorkItem items[max_items];
  std::byte* pointers[max_pointers];
  Cancellation cancellation{};
};

// Indexes a call's buffers. A plain call has only `in` and `out`. In a fused call, `operand` is the
// addend or residual, `per_column` the norm's weight, and `intermediate` the gathered data or sum.
namespace role {
enum Role { in, operand, per_column, out, intermediate, count };
constexpr bool is_written(int role) { return role >= out; }
}  // namespace role

struct FusedRankArgs {
  std::byte* buffers[role::count];  // Null for a buffer that the rank does not pass.
  float epsilon;
};

// A collective with its arithmetic: an all-gather and an add, or an all-reduce, an add and a norm.
struct FusedKernelArgs {
  DataType type;
  bool normalizes;
  bool aligned;  // All pointers and `row_bytes` are multiples of `pack_bytes`.
  int rank_count;
  std::uint64_t rows;  // In an all-gather, each rank's part is one row.
  std::uint64_t row_bytes;
  FusedRankArgs ranks[max_kernel_ranks];
  Cancellation cancellation{};
};
static_assert(sizeof(FusedKernelArgs) <= 4096, "the most that every GPU takes as arguments");

// Each thread moves one pack at a time.
inline constexpr unsigned pack_bytes = 16;
inline constexpr unsigned block_threads = 256;

struct LaunchGrid {
  unsigned columns;
  unsigned rows;
};

constexpr unsigned blocks_for(std::uint64_t bytes) {
  constexpr std::uint64_t block_bytes = std::uint64_t{block_threads} * pack_bytes;
  return static_cast<unsigned>((bytes + block_bytes - 1) / block_bytes);
}

// One row of blocks for each item, wide enough to give each pack of the longest item a thread.
constexpr LaunchGrid grid_of(const KernelArgs& args) {
  std::uint64_t longest = 0;
  for (int i = 0; i < args.item_count; ++i) {
    if (args.items[i].bytes > longest) longest = args.items[i].bytes;
  }
  return {blocks_for(longest), static_cast<unsigned>(args.item_count)};
}

// An all-gather gets a row of blocks for each part. In a norm, a block takes whole rows in a loop.
constexpr LaunchGrid grid_of(const FusedKernelArgs& args) {
  constexpr std::uint64_t max_blocks = 1 << 16;
  if (!args.normalizes) return {blocks_for(args.row_bytes), static_cast<unsigned>(args.rows)};
  return {static_cast<unsigned>(args.rows < max_blocks ? args.rows : max_blocks), 1};
}

}  // namespace shoal::detail::gpu
