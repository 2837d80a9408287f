// The local steps of a sharded topk or layer_norm, for callers that do the all-gather themselves.
// Buffers are dense local tensors of `plan.inputs[i].to` and `plan.outputs[i]` in host memory, of
// float16, bfloat16, float32 or float64. A wrong type or length is a `LayoutError`.
//
// `summary` has `plan.summary_bytes(0, rank)` bytes. `gathered` is the summaries of the ranks of
// `mesh.group(rank, plan.merges[0].axes)`, concatenated. Neither needs any alignment.
#pragma once

#include <cstddef>
#include <span>

#include "shoal/infer.hpp"

namespace shoal {

/// NaN counts as the largest value, and ties go to the lowest global index.
SHOAL_API void summarise_topk(const OperatorPlan& plan, int rank, Input in, bool largest,
                              std::span<std::byte> summary);
/// The best come first. `indices` are int64.
SHOAL_API void finish_topk(const OperatorPlan& plan, int rank, std::span<const std::byte> gathered,
                           bool largest, Output values, Output indices);

SHOAL_API void summarise_layer_norm(const OperatorPlan& plan, int rank, Input in,
                                    std::span<std::byte> summary);
/// `weight` and `bias` are each `{}`, or the rank's part, in any float type. `out` may be `in`.
/// `statistics`, unless empty, gets each row's mean and 1/sqrt(variance + eps), side by side.
SHOAL_API void finish_layer_norm(const OperatorPlan& plan, int rank,
                                 std::span<const std::byte> gathered, Input in, Input weight,
                                 Input bias, double eps, Output out,
                                 std::span<double> statistics = {});

}  // namespace shoal
