// Which elements each rank sends to each other rank in one step of a redistribution.
#pragma once

#include <vector>

#include "layout/pieces.hpp"
#include "shoal/redistribution.hpp"

namespace shoal::layouts {

// The axes of size above 1 over which `to` is partial and `from` is not.
Axes newly_partial_axes(const Layout& from, const Layout& to);

// A rank takes each element from the holder that is nearest to it: the one with its own coordinates
// on every axis that `from` does not shard over. So replicas share the sending.
class StepTransfers {
 public:
  explicit StepTransfers(const Redistribution::Step& step);

  Redistribution::Transfer transfer(int rank, int peer) const;
  std::int64_t bytes_received(int rank) const;
  // True only if all messages within a group have one length. It may be false though they do.
  bool is_even() const;

 private:
  struct Dimension {
    const Axes& from_axes;
    const Axes& to_axes;
    Pieces from;
    Pieces to;
  };

  // When a replicated value becomes partial, only the first replica keeps it.
  bool keeps_values(const Coordinate& coordinate) const;
  std::int64_t supplied_length(const Dimension& dimension, const Coordinate& coordinate) const;
  bool is_even(const Dimension& dimension) const;
  std::vector<Redistribution::Box> boxes(const Coordinate& sender, const Coordinate& receiver,
                                         std::int64_t Overlap::*side) const;

  const Redistribution::Step& step_;
  const Mesh& mesh_;
  std::vector<Dimension> dimensions_;
  Axes from_replicas_;  // The newly partial axes that `from` does not shard over.
};

// Adds what each rank receives, in the order of the mesh's ranks.
void add_bytes_received(const Redistribution& redistribution, Extents& bytes);

}  // namespace shoal::layouts
