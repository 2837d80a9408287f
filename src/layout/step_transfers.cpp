#include "layout/step_transfers.hpp"

#include "layout/text.hpp"

namespace shoal::layouts {

Axes newly_partial_axes(const Layout& from, const Layout& to) {
  return without(nontrivial_axes(to.mesh(), to.partial_axes()), from.partial_axes());
}

StepTransfers::StepTransfers(const Redistribution::Step& step)
    : step_(step),
      mesh_(step.from.layout.mesh()),
      from_replicas_(newly_partial_axes(step.from.layout, step.to.layout)) {
  for (int dimension = 0; dimension < count_of(step.from.shape); ++dimension) {
    const Axes& axes = step.from.layout.dimensions()[dimension].axes;
    dimensions_.push_back({axes, step.to.layout.dimensions()[dimension].axes,
                           Pieces::of(step.from, dimension), Pieces::of(step.to, dimension)});
    from_replicas_ = without(from_replicas_, axes);
  }
}

bool StepTransfers::keeps_values(const Coordinate& coordinate) const {
  return shard_at(mesh_, from_replicas_, coordinate) == 0;
}

std::vector<Redistribution::Box> StepTransfers::boxes(const Coordinate& sender,
                                                      const Coordinate& receiver,
                                                      std::int64_t Overlap::*side) const {
  std::vector<Redistribution::Box> boxes(keeps_values(receiver) ? 1 : 0);
  for (const Dimension& dimension : dimensions_) {
    const std::vector<Overlap> overlaps =
        overlaps_of(dimension.from, shard_at(mesh_, dimension.from_axes, sender), dimension.to,
                    shard_at(mesh_, dimension.to_axes, receiver));
    std::vector<Redistribution::Box> longer;
    for (const Redistribution::Box& box : boxes) {
      for (const Overlap& overlap : overlaps) {
        longer.emplace_back(box).push_back({overlap.*side, overlap.*side + overlap.length});
      }
    }
    boxes = std::move(longer);
  }
  return boxes;
}

Redistribution::Transfer StepTransfers::transfer(int rank, int peer) const {
  const Coordinate here = mesh_.coordinate(rank);
  const Coordinate there = mesh_.coordinate(peer);
  return {peer, boxes(here, there, &Overlap::first), boxes(there, here, &Overlap::second)};
}

std::int64_t StepTransfers::supplied_length(const Dimension& dimension,
                                            const Coordinate& coordinate) const {
  const int shard = shard_at(mesh_, dimension.to_axes, coordinate);
  if (!step_.fills) return dimension.to.length(shard);
  const Axes crossed = among(dimension.from_axes, step_.axes);
  Coordinate sender = coordinate;
  std::int64_t length = 0;
  for (int member = 0; member < shard_count(mesh_, crossed); ++member) {
    move_to_shard(mesh_, crossed, member, sender);
    length += common_length(dimension.from, shard_at(mesh_, dimension.from_axes, sender),
                            dimension.to, shard);
  }
  return length;
}

std::int64_t StepTransfers::bytes_received(int rank) const {
  const Coordinate coordinate = mesh_.coordinate(rank);
  if (!step_.collective || !keeps_values(coordinate)) return 0;
  std::int64_t supplied = 1;
  std::int64_t own = 1;
  for (const Dimension& dimension : dimensions_) {
    supplied *= supplied_length(dimension, coordinate);
    own *= common_length(dimension.from, shard_at(mesh_, dimension.from_axes, coordinate),
                         dimension.to, shard_at(mesh_, dimension.to_axes, coordinate));
  }
  const auto width = static_cast<std::int64_t>(size_of(step_.from.type));
  const std::int64_t members = shard_count(mesh_, step_.axes);
  switch (*step_.collective) {
    case Collective::all_reduce: return width * 2 * (members - 1) * divide_up(own, members);
    case Collective::reduce_scatter:
    case Collective::reduce_scatter_v: return width * (members - 1) * own;
    default: return width * (supplied - own);
  }
}

bool StepTransfers::is_even(const Dimension& dimension) const {
  // A receiver's shard fixes the sender's coordinates on the axes that the group does not span.
  const Axes open = without(dimension.from_axes, without(dimension.to_axes, step_.axes));
  Coordinate sender(mesh_.shape().size());
  const std::int64_t first = common_length(dimension.from, 0, dimension.to, 0);
  for (int shard = 0; shard < dimension.to.shards; ++shard) {
    move_to_shard(mesh_, dimension.to_axes, shard, sender);
    for (int member = 0; member < shard_count(mesh_, open); ++member) {
      move_to_shard(mesh_, open, member, sender);
      const int from = shard_at(mesh_, dimension.from_axes, sender);
      if (common_length(dimension.from, from, dimension.to, shard) != first) return false;
    }
  }
  return true;
}

bool StepTransfers::is_even() const {
  return std::all_of(dimensions_.begin(), dimensions_.end(),
                     [&](const Dimension& dimension) { return is_even(dimension); });
}

void add_bytes_received(const Redistribution& redistribution, Extents& bytes) {
  const std::vector<int>& ranks = redistribution.from.layout.mesh().ranks();
  for (const Redistribution::Step& step : redistribution.steps) {
    if (!step.collective) continue;
    const StepTransfers traffic(step);
    for (int position = 0; position < count_of(ranks); ++position) {
      bytes[position] += traffic.bytes_received(ranks[position]);
    }
  }
}

}  // namespace shoal::layouts
