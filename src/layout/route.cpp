#include "layout/route.hpp"

#include "layout/text.hpp"

namespace shoal::layouts {

Axes newly_partial_axes(const Layout& from, const Layout& to) {
  Axes axes = long_axes(to.mesh(), to.partial_axes());
  std::erase_if(axes, [&](int axis) { return has(from.partial_axes(), axis); });
  return axes;
}

Route::Route(const Redistribution::Step& step)
    : step_(step),
      mesh_(step.from.layout.mesh()),
      from_replicas_(newly_partial_axes(step.from.layout, step.to.layout)) {
  for (int dimension = 0; dimension < count_of(step.from.shape); ++dimension) {
    const Axes& axes = step.from.layout.dimensions()[dimension].axes;
    dimensions_.push_back({axes, step.to.layout.dimensions()[dimension].axes,
                           Pieces::of(step.from, dimension), Pieces::of(step.to, dimension)});
    std::erase_if(from_replicas_, [&](int axis) { return has(axes, axis); });
  }
}

bool Route::keeps_values(const Coordinate& place) const {
  return shard_at(mesh_, from_replicas_, place) == 0;
}

std::vector<Redistribution::Box> Route::boxes(const Coordinate& sender, const Coordinate& receiver,
                                              std::int64_t Run::*side) const {
  std::vector<Redistribution::Box> boxes(keeps_values(receiver) ? 1 : 0);
  for (const Dimension& dimension : dimensions_) {
    const std::vector<Run> runs =
        common_runs(dimension.from, shard_at(mesh_, dimension.from_axes, sender), dimension.to,
                    shard_at(mesh_, dimension.to_axes, receiver));
    std::vector<Redistribution::Box> longer;
    for (const Redistribution::Box& box : boxes) {
      for (const Run& run : runs) {
        longer.emplace_back(box).push_back({run.*side, run.*side + run.length});
      }
    }
    boxes = std::move(longer);
  }
  return boxes;
}

Redistribution::Transfer Route::transfer(int rank, int peer) const {
  const Coordinate here = mesh_.coordinate(rank);
  const Coordinate there = mesh_.coordinate(peer);
  return {peer, boxes(here, there, &Run::first), boxes(there, here, &Run::second)};
}

std::int64_t Route::supplied_length(const Dimension& dimension, const Coordinate& place) const {
  const int shard = shard_at(mesh_, dimension.to_axes, place);
  if (!step_.fills) return dimension.to.length(shard);
  Axes reached = dimension.from_axes;
  std::erase_if(reached, [&](int axis) { return !has(step_.axes, axis); });
  Coordinate sender = place;
  std::int64_t length = 0;
  for (int member = 0; member < shard_count(mesh_, reached); ++member) {
    move_to_shard(mesh_, reached, member, sender);
    length += common_length(dimension.from, shard_at(mesh_, dimension.from_axes, sender),
                            dimension.to, shard);
  }
  return length;
}

std::int64_t Route::bytes_received(int rank) const {
  const Coordinate place = mesh_.coordinate(rank);
  if (!step_.collective || !keeps_values(place)) return 0;
  std::int64_t supplied = 1;
  std::int64_t own = 1;
  for (const Dimension& dimension : dimensions_) {
    supplied *= supplied_length(dimension, place);
    own *= common_length(dimension.from, shard_at(mesh_, dimension.from_axes, place), dimension.to,
                         shard_at(mesh_, dimension.to_axes, place));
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

bool Route::is_even(const Dimension& dimension) const {
  // A receiver's shard fixes the sender's coordinates on the axes that the group does not span.
  Axes open = dimension.from_axes;
  std::erase_if(open,
                [&](int axis) { return has(dimension.to_axes, axis) && !has(step_.axes, axis); });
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

bool Route::is_even() const {
  return std::all_of(dimensions_.begin(), dimensions_.end(),
                     [&](const Dimension& dimension) { return is_even(dimension); });
}

void add_bytes_received(const Redistribution& redistribution, Extents& bytes) {
  const std::vector<int>& ranks = redistribution.from.layout.mesh().ranks();
  for (const Redistribution::Step& step : redistribution.steps) {
    if (!step.collective) continue;
    const Route route(step);
    for (int position = 0; position < count_of(ranks); ++position) {
      bytes[position] += route.bytes_received(ranks[position]);
    }
  }
}

}  // namespace shoal::layouts
