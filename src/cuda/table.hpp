// What one kernel launch does. It travels as the kernel's argument, so nothing is copied first.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shoal/types.hpp"

namespace shoal::detail::gpu {

// An all-reduce names two buffers of every rank in one job.
inline constexpr int most_members = 64;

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

// Either all its jobs reduce, or none does.
struct Table {
  static constexpr int most_jobs = 64;
  static constexpr int most_pointers = 2 * most_members;

  DataType type;
  Reduce op;
  int job_count;
  int pointer_count;
  Job jobs[most_jobs];
  std::byte* pointers[most_pointers];
};

// Each thread moves one pack at a time.
inline constexpr unsigned pack_bytes = 16;
inline constexpr unsigned block_threads = 256;

}  // namespace shoal::detail::gpu
