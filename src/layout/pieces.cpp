#include "layout/pieces.hpp"

#include "layout/text.hpp"

namespace shoal::layouts {
namespace {

// Drops empty segments, and joins neighbours wherever no shard then needs two pieces.
Pieces with_fewest_segments(const Pieces& pieces) {
  Pieces fewest{pieces.shards, {0}};
  const auto next_shard = [&] { return fewest.count() % pieces.shards; };
  int last_shard = -1;
  for (int index = 0; index < pieces.count(); ++index) {
    if (pieces.piece(index).length() == 0) continue;
    const int shard = index % pieces.shards;
    if (shard == last_shard) fewest.bounds.pop_back();
    while (next_shard() != shard) fewest.bounds.push_back(pieces.bounds[index]);
    fewest.bounds.push_back(pieces.bounds[index + 1]);
    last_shard = shard;
  }
  while (next_shard() != 0 || fewest.count() == 0) fewest.bounds.push_back(pieces.bounds.back());
  return fewest;
}

template <class Visit>
void for_each_overlap(const Pieces& a, int i, const Pieces& b, int j, const Visit& visit) {
  std::int64_t a_held = 0;
  std::int64_t b_held = 0;
  while (i < a.count() && j < b.count()) {
    const Interval first = a.piece(i);
    const Interval second = b.piece(j);
    const std::int64_t start = std::max(first.start, second.start);
    const std::int64_t length = std::min(first.stop, second.stop) - start;
    if (length > 0)
      visit(Overlap{a_held + start - first.start, b_held + start - second.start, length});
    if (first.stop <= second.stop) {
      a_held += first.length();
      i += a.shards;
    } else {
      b_held += second.length();
      j += b.shards;
    }
  }
}

}  // namespace

std::int64_t element_count(const Extents& shape) {
  std::int64_t count = 1;
  for (const std::int64_t length : shape) {
    if (length < 0) refuse("the shape {} has a negative length.", shape_text(shape));
    if (length > max_elements / count) refuse("the shape {} is too large.", shape_text(shape));
    count *= std::max<std::int64_t>(length, 1);
  }
  return has(shape, 0) ? 0 : count;
}

void add_unique_axis(const Mesh& mesh, int axis, Axes& used) {
  if (axis < 0 || axis >= count_of(mesh.shape())) {
    refuse("unknown mesh axis {}. The mesh {} has {}.", axis, to_string(mesh), mesh.shape().size());
  }
  if (has(used, axis)) {
    refuse("the mesh axis \"{}\" is repeated. It may be used only once.", mesh.names()[axis]);
  }
  used.push_back(axis);
}

Axes nontrivial_axes(const Mesh& mesh, Axes axes) {
  std::erase_if(axes, [&](int axis) { return mesh.shape()[axis] == 1; });
  return axes;
}

Axes sharded_axes(const Layout& layout) {
  Axes axes;
  for (const Sharding& sharding : layout.dimensions()) {
    for (const int axis : sharding.axes) axes.push_back(axis);
  }
  return axes;
}

int shard_count(const Mesh& mesh, const Axes& axes) {
  int count = 1;
  for (const int axis : axes) count *= mesh.shape()[axis];
  return count;
}

int shard_at(const Mesh& mesh, const Axes& axes, const Coordinate& coordinate) {
  int shard = 0;
  for (const int axis : axes) shard = shard * mesh.shape()[axis] + coordinate[axis];
  return shard;
}

void move_to_shard(const Mesh& mesh, const Axes& axes, int shard, Coordinate& coordinate) {
  for (int index = count_of(axes); index-- > 0;) {
    const int size = mesh.shape()[axes[index]];
    coordinate[axes[index]] = shard % size;
    shard /= size;
  }
}

Pieces Pieces::of(const Mesh& mesh, const Sharding& sharding, std::int64_t length) {
  Pieces segments{1, {0}};
  for (const std::int64_t each : sharding.segments) {
    segments.bounds.push_back(segments.bounds.back() + each);
  }
  if (sharding.segments.empty()) segments.bounds.push_back(length);
  if (sharding.cuts.empty()) {
    for (const int axis : sharding.axes) segments = segments.refined(mesh.shape()[axis]);
    return segments;
  }
  Pieces pieces{shard_count(mesh, sharding.axes), {0}};
  auto cut = sharding.cuts.begin();
  for (int segment = 0; segment < segments.count(); ++segment) {
    for (int shard = 1; shard < pieces.shards; ++shard) pieces.bounds.push_back(*cut++);
    pieces.bounds.push_back(segments.piece(segment).stop);
  }
  return pieces;
}

Pieces Pieces::of(const TensorSpec& tensor, int dimension) {
  return of(tensor.layout.mesh(), tensor.layout.dimensions()[dimension], tensor.shape[dimension]);
}

std::int64_t Pieces::longest() const {
  std::int64_t most = 0;
  for (int shard = 0; shard < shards; ++shard) most = std::max(most, length(shard));
  return most;
}

std::int64_t Pieces::held_below(int shard, std::int64_t index) const {
  std::int64_t held = 0;
  for (int each = shard; each < count(); each += shards) {
    held += std::clamp(index, bounds[each], bounds[each + 1]) - bounds[each];
  }
  return held;
}

Pieces Pieces::refined(int ways) const {
  Pieces finer{shards * ways, {0}};
  for (int index = 0; index < count(); ++index) {
    const Interval whole = piece(index);
    const std::int64_t chunk = divide_up(whole.length(), ways);
    for (int way = 1; way <= ways; ++way) {
      finer.bounds.push_back(std::min(whole.start + way * chunk, whole.stop));
    }
  }
  return finer;
}

Sharding Pieces::sharding(const Mesh& mesh, const Axes& axes) const {
  const Pieces fewest = with_fewest_segments(*this);
  Sharding simplest{axes};
  for (int first = 0; first < fewest.count() && fewest.count() > shards; first += shards) {
    simplest.segments.push_back(fewest.bounds[first + shards] - fewest.bounds[first]);
  }
  if (of(mesh, simplest, bounds.back()).bounds == fewest.bounds) return simplest;
  for (int index = 0; index < fewest.count(); ++index) {
    if (index % shards != 0) simplest.cuts.push_back(fewest.bounds[index]);
  }
  return simplest;
}

std::vector<Overlap> overlaps_of(const Pieces& a, int a_shard, const Pieces& b, int b_shard) {
  std::vector<Overlap> overlaps;
  for_each_overlap(a, a_shard, b, b_shard, [&](const Overlap& overlap) {
    const bool continues = !overlaps.empty() &&
                           overlaps.back().first + overlaps.back().length == overlap.first &&
                           overlaps.back().second + overlaps.back().length == overlap.second;
    if (continues) {
      overlaps.back().length += overlap.length;
    } else {
      overlaps.push_back(overlap);
    }
  });
  return overlaps;
}

std::int64_t common_length(const Pieces& a, int a_shard, const Pieces& b, int b_shard) {
  std::int64_t length = 0;
  for_each_overlap(a, a_shard, b, b_shard,
                   [&](const Overlap& overlap) { length += overlap.length; });
  return length;
}

}  // namespace shoal::layouts
