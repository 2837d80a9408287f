// Chunks, cuts and segments in one form, and the arithmetic of shards.
#pragma once

#include <cstdint>
#include <vector>

#include "shoal/layout.hpp"

namespace shoal::layouts {

using Axes = std::vector<int>;
using Coordinate = std::vector<int>;

// So that a count of bytes, summed over peers, fits 64 bits.
inline constexpr std::int64_t max_elements = std::int64_t{1} << 48;

inline std::int64_t divide_up(std::int64_t a, std::int64_t b) { return a / b + (a % b != 0); }
// Refuses a negative length, and more than `max_elements`.
std::int64_t element_count(const Extents& shape);

// Adds `axis` to `used`, or refuses it as unknown or repeated.
void claim_axis(const Mesh& mesh, int axis, Axes& used);
// Those of `axes` that are longer than 1.
Axes long_axes(const Mesh& mesh, Axes axes);
Axes sharded_axes(const Layout& layout);
int shard_count(const Mesh& mesh, const Axes& axes);
int shard_at(const Mesh& mesh, const Axes& axes, const Coordinate& place);
void move_to_shard(const Mesh& mesh, const Axes& axes, int shard, Coordinate& place);

// A dimension as consecutive pieces, which are dealt to the shards in turn.
struct Pieces {
  static Pieces of(const Mesh& mesh, const Sharding& sharding, std::int64_t length);
  static Pieces of(const TensorSpec& tensor, int dimension);

  int count() const { return static_cast<int>(bounds.size()) - 1; }
  Interval piece(int index) const { return {bounds[index], bounds[index + 1]}; }
  std::int64_t length(int shard) const { return held_below(shard, bounds.back()); }
  std::int64_t longest() const;
  // How many of the shard's indices are less than `index`.
  std::int64_t held_below(int shard, std::int64_t index) const;
  // With each piece cut into chunks for a further, minor axis.
  Pieces refined(int ways) const;
  // The simplest sharding that gives these pieces.
  Sharding sharding(const Mesh& mesh, const Axes& axes) const;

  int shards = 1;
  Extents bounds;
};

// Indices that two shards have in common, by where they start in each one's local tensor.
struct Run {
  std::int64_t first;
  std::int64_t second;
  std::int64_t length;
};
std::vector<Run> common_runs(const Pieces& a, int a_shard, const Pieces& b, int b_shard);
std::int64_t common_length(const Pieces& a, int a_shard, const Pieces& b, int b_shard);

}  // namespace shoal::layouts
