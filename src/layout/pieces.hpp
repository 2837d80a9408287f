// Which indices of a dimension each shard holds, whether it is cut by chunks, cuts or segments.
#pragma once

#include <cstdint>
#include <vector>

#include "shoal/layout.hpp"

namespace shoal::layouts {

using Axes = std::vector<int>;
using Coordinate = std::vector<int>;

// The limit keeps a count of bytes, summed over peers, within 64 bits.
inline constexpr std::int64_t max_elements = std::int64_t{1} << 48;

inline std::int64_t divide_up(std::int64_t a, std::int64_t b) { return a / b + (a % b != 0); }
// Refuses a negative length, and more than `max_elements`.
std::int64_t element_count(const Extents& shape);

// Adds `axis` to `used`, or refuses it as unknown or repeated.
void add_unique_axis(const Mesh& mesh, int axis, Axes& used);
// Those of `axes` whose size is more than 1.
Axes nontrivial_axes(const Mesh& mesh, Axes axes);
Axes sharded_axes(const Layout& layout);
// Shards are numbered row-major over `axes`. `move_to_shard` sets a coordinate on those axes.
int shard_count(const Mesh& mesh, const Axes& axes);
int shard_at(const Mesh& mesh, const Axes& axes, const Coordinate& coordinate);
void move_to_shard(const Mesh& mesh, const Axes& axes, int shard, Coordinate& coordinate);

// A dimension cut into consecutive pieces. Piece i belongs to shard i % `shards`, so a shard has
// one piece of each segment.
struct Pieces {
  static Pieces of(const Mesh& mesh, const Sharding& sharding, std::int64_t length);
  static Pieces of(const TensorSpec& tensor, int dimension);

  int count() const { return static_cast<int>(bounds.size()) - 1; }
  Interval piece(int index) const { return {bounds[index], bounds[index + 1]}; }
  std::int64_t length(int shard) const { return held_below(shard, bounds.back()); }
  std::int64_t longest() const;
  // How many of the shard's indices are less than `index`.
  std::int64_t held_below(int shard, std::int64_t index) const;
  // Cuts each piece into `ways` chunks, as sharding over one more, minor, axis does.
  Pieces refined(int ways) const;
  // The simplest sharding that gives these pieces.
  Sharding sharding(const Mesh& mesh, const Axes& axes) const;

  int shards = 1;
  Extents bounds;
};

// A range of indices that two shards both hold, with its start in each one's local tensor.
struct Overlap {
  std::int64_t first;
  std::int64_t second;
  std::int64_t length;
};
std::vector<Overlap> overlaps_of(const Pieces& a, int a_shard, const Pieces& b, int b_shard);
std::int64_t common_length(const Pieces& a, int a_shard, const Pieces& b, int b_shard);

}  // namespace shoal::layouts
