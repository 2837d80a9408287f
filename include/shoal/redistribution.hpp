// The steps that take a tensor from one layout to another, as data. Nothing here communicates.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shoal/layout.hpp"

namespace shoal {

/// Partial values are reduced first. Then each rank receives just the elements that it lacks.
struct SHOAL_API Redistribution {
  /// A sub-array of a local tensor: an interval for each dimension. It has at least one element.
  using Box = std::vector<Interval>;

  /// A rank's traffic with one peer. A message is its boxes in order, each row-major.
  struct Transfer {
    int peer = 0;
    std::vector<Box> send{};     ///< In the local tensor before the step.
    std::vector<Box> receive{};  ///< In the local tensor after it.
  };

  /// Turns local tensors of `from` into those of `to`, within `mesh.group(rank, axes)`.
  ///
  ///     no collective      copies the boxes of the only transfer, which is with the rank itself
  ///     all_gather(_v)     `send` is the same for every peer
  ///     all_to_all(_v)
  ///     reduce_scatter(_v) reduces what arrives by `from.layout.partial_op()`; `receive` is the
  ///                        whole local tensor for every peer
  ///     all_reduce         the same, but `send` is the whole local tensor too
  ///
  /// The forms without _v are used only where all of a group's messages have one length.
  struct SHOAL_API Step {
    /// One for each member of the group, in its order, `rank` included.
    std::vector<Transfer> transfers(int rank) const;
    /// Counts only bytes from other ranks. An all_reduce of n elements among p counts as
    /// 2(p-1)ceil(n/p) of them.
    std::int64_t bytes_received(int rank) const;

    TensorSpec from;
    TensorSpec to;
    std::optional<Collective> collective{};
    std::vector<int> axes{};
    /// The step makes values partial: what no box covers is the identity of `to`'s operator.
    bool fills = false;
  };

  std::int64_t bytes_received(int rank) const;
  /// The most that any rank receives.
  std::int64_t bytes_received() const;

  TensorSpec from;
  TensorSpec to;
  /// Empty where every rank's local tensor stays as it is.
  std::vector<Step> steps{};
};

/// Works between any two layouts on one mesh.
SHOAL_API Redistribution plan_redistribution(const TensorSpec& from, const Layout& to);

}  // namespace shoal
