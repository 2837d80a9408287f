// From every rank's schedule to the jobs of one kernel. Pure.
//
// Where one rank can reach all buffers, no message needs to travel. So the schedules are run on
// symbols, to learn which inputs end up in which outputs, and only that is left for the device.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "call/extents.hpp"
#include "cuda/table.hpp"

namespace shoal::detail::gpu {

struct Piece {
  int rank;
  int slice;

  bool operator<(const Piece& other) const {
    return rank != other.rank ? rank < other.rank : slice < other.slice;
  }
};

// Slices of inputs, and the slices of outputs that get their reduction, or a copy of the only one.
struct Flow {
  std::vector<Piece> sources;
  std::vector<Piece> destinations;
  bool reduces = false;
  // The flow that reads what this one overwrites in place, and overwrites what it reads; or -1.
  int mirror = -1;
};

std::vector<Flow> fuse(Collective collective, int size, int root);

// One rank's buffers, at the addresses that the kernel is to use.
struct Side {
  std::byte* in;
  std::byte* out;
  std::span<const Extent> extents;
};

// Thrown where two ranks of an uneven call differ about the part that passes between them.
struct UnequalParts {
  int sender;
  int receiver;
  std::size_t sent_bytes;
  std::size_t expected_bytes;
};

// As few tables as hold the jobs. None if nothing has to move.
std::vector<Table> make_tables(std::span<const Flow> flows, std::span<const Side> sides,
                               DataType type, Reduce op);

// For an all-gather whose parts have `in_bytes`, or else for an all-reduce of that many, in rows.
FusedTable make_fused_table(std::span<const FusedTable::Rank> ranks, DataType type,
                            std::size_t in_bytes, std::optional<std::size_t> row_bytes);

}  // namespace shoal::detail::gpu
