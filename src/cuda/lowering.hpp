// Lowers all ranks' schedules to the work items of one kernel. It calls no device.
//
// Where one rank can reach all buffers, no message needs to travel. So the schedules are run on
// symbols, to learn which inputs end up in which outputs, and only that is left for the device.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "call/extents.hpp"
#include "cuda/kernel_args.hpp"

namespace shoal::detail::gpu {

struct RankSlice {
  int rank;
  int index;

  auto operator<=>(const RankSlice&) const = default;  // NOLINT(modernize-use-nullptr)
};

// Input slices, and the output slices that get their reduction, or a copy if there is only one.
struct Dataflow {
  std::vector<RankSlice> sources;
  std::vector<RankSlice> destinations;
  bool reduces = false;
  // The index of the flow that copies between the same two slices the other way, or -1. In place,
  // each would overwrite the other's source, so they become one swap.
  int opposite = -1;
};

std::vector<Dataflow> flatten_schedules(Collective collective, int size, int root);

// One rank's buffers, at the addresses that the kernel is to use.
struct RankOperands {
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

// As few launches as hold the work items, and none if nothing has to move.
std::vector<KernelArgs> make_kernel_args(std::span<const Dataflow> flows,
                                         std::span<const RankOperands> ranks, DataType type,
                                         Reduce op);

// An all-reduce and norm if there is a `row_bytes`, else an all-gather. Each input has `in_bytes`.
FusedKernelArgs make_fused_args(std::span<const FusedRankArgs> ranks, DataType type,
                                std::size_t in_bytes, std::optional<std::size_t> row_bytes);

}  // namespace shoal::detail::gpu
