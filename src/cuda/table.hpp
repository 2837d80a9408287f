// What one kernel launch does. It travels as the kernel's argument, so nothing is copied first.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shoal/types.hpp"

namespace shoal::detail::gpu {

// An all-reduce names two buffers of every rank in one job.
inline constexpr int max_members = 64;

// Jobs run in any order. Within a job, a position is read in all sources before it is written in
// any destination, so a destination may be one of the sources.
struct Job {
  enum class Kind : std::uint8_t {
    copy,      // One source to every destination.
    reduce,    // As `ReduceKernel`, with the number of sources as the divisor.
    exchange,  // Two sources, each to the destination in the same position.
  };

  std::uint64_t bytes;
  Kind kind;
  std::uint8_t first;  // In `pointers`: the sources, and then the destinations.
  std::uint8_t sources;
  std::uint8_t destinations;
  bool aligned;  // All its pointers, to a pack.
};

// A kernel does nothing if `word`, in device memory, holds `value` when it starts.
struct Cancellation {
  const std::uint32_t* word = nullptr;
  std::uint32_t value = 0;
};

// Either all its jobs reduce, or none does.
struct Table {
  static constexpr int max_jobs = 64;
  static constexpr int max_pointers = 2 * max_members;

  DataType type;
  Reduce op;
  int job_count;
  int pointer_count;
  Job jobs[max_jobs];
  std::byte* pointers[max_pointers];
  Cancellation cancellation{};
};

// The buffers of a call. Only a fused one has more than `in` and `out`, named as in `Fusion`.
namespace role {
enum Role { in, operand, per_column, out, intermediate, count };
constexpr bool is_written(int role) { return role >= out; }
}  // namespace role

// A collective with its arithmetic: an all-gather and an add, or an all-reduce, an add and a norm.
struct FusedTable {
  struct Rank {
    std::byte* buffers[role::count];  // Null where it has none.
    float epsilon;
  };

  DataType type;
  bool normalizes;
  bool aligned;  // All its pointers and `row_bytes`, to a pack.
  int rank_count;
  std::uint64_t rows;  // In an all-gather, each rank's part is one.
  std::uint64_t row_bytes;
  Rank ranks[max_members];
  Cancellation cancellation{};
};
static_assert(sizeof(FusedTable) <= 4096, "the most that every GPU takes as arguments");

// Each thread moves one pack at a time.
inline constexpr unsigned pack_bytes = 16;
inline constexpr unsigned block_threads = 256;

struct Grid {
  unsigned columns;
  unsigned rows;
};

constexpr unsigned blocks_for(std::uint64_t bytes) {
  constexpr std::uint64_t block_bytes = std::uint64_t{block_threads} * pack_bytes;
  return static_cast<unsigned>((bytes + block_bytes - 1) / block_bytes);
}

// A row of blocks for each job, and a pack for each thread of the longest.
constexpr Grid grid_of(const Table& table) {
  std::uint64_t longest = 0;
  for (int i = 0; i < table.job_count; ++i) {
    if (table.jobs[i].bytes > longest) longest = table.jobs[i].bytes;
  }
  return {blocks_for(longest), static_cast<unsigned>(table.job_count)};
}

// A row of blocks for each part that is gathered. A block normalizes whole rows, one after another.
constexpr Grid grid_of(const FusedTable& table) {
  constexpr std::uint64_t max_blocks = 1 << 16;
  if (!table.normalizes) return {blocks_for(table.row_bytes), static_cast<unsigned>(table.rows)};
  return {static_cast<unsigned>(table.rows < max_blocks ? table.rows : max_blocks), 1};
}

}  // namespace shoal::detail::gpu
