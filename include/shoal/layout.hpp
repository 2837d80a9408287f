// Meshes of ranks, and layouts of tensors on them. Nothing here communicates, and any thread may
// use any of it. A `Mesh` or `Layout` is an immutable handle: cheap to copy, hash and compare.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/error.hpp"
#include "shoal/export.hpp"
#include "shoal/types.hpp"

namespace shoal {

/// A bad mesh, layout, rule or argument, or a policy's refusal. Nothing was sent.
class SHOAL_API LayoutError : public Error {
 public:
  explicit LayoutError(const std::string& message) : Error(ErrorCode::invalid_argument, message) {}
};

/// A length, or an index, for each dimension of a tensor.
using Extents = std::vector<std::int64_t>;

struct Interval {
  std::int64_t length() const { return stop - start; }
  bool operator==(const Interval&) const = default;

  std::int64_t start = 0;
  std::int64_t stop = 0;
};

class Layout;

/// Ranks on a grid with named axes, like PyTorch's DeviceMesh. Axes are numbered from the left.
class SHOAL_API Mesh {
 public:
  /// `ranks` is in row-major order; left empty, it is 0, 1, 2 and so on.
  Mesh(std::vector<int> shape, std::vector<std::string> names, std::vector<int> ranks = {});
  /// The inverse of `to_string`: "dp=2, tp=4", or "tp=2; ranks(3 1)".
  static Mesh parse(std::string_view text);

  const std::vector<int>& shape() const;
  const std::vector<std::string>& names() const;
  const std::vector<int>& ranks() const;
  int size() const;
  int axis(std::string_view name) const;
  bool contains(int rank) const;
  std::vector<int> coordinate(int rank) const;
  /// The ranks that differ from `rank` only along `axes`, row-major in the order of `axes`.
  std::vector<int> group(int rank, std::span<const int> axes) const;

  /// Parses the text of a layout, as `to_string` writes it. Commas separate the dimensions:
  ///
  ///     "dp, -"                     rows over dp, whole columns
  ///     "dp+tp, -"                  rows over two axes, the major one first
  ///     "-, tp cuts(3 7)"           three shards that meet at 3 and 7
  ///     "-, tp segments(64 16 16)"  three segments, each in chunks
  ///     "dp, -; sum(tp)"            the true values are the sums over tp
  Layout layout(std::string_view text) const;

  std::size_t hash() const;
  bool operator==(const Mesh& other) const;

 private:
  struct Data;
  std::shared_ptr<const Data> data_;
};

/// How one dimension is cut. With neither `segments` nor `cuts` it is in chunks: ceil(n/p) for
/// each shard, axis after axis, so that trailing shards are short or empty.
struct Sharding {
  bool operator==(const Sharding&) const = default;

  /// Mesh axes, the major one first. None for a dimension that every rank holds whole.
  std::vector<int> axes{};
  /// The lengths of consecutive parts of the dimension, each of which is cut over all the shards.
  Extents segments{};
  /// Where each shard but the first starts, counted from the start of the dimension: for p shards,
  /// p-1 offsets in each segment.
  Extents cuts{};
};

/// A `Sharding` for each dimension. The axes that none of them uses are replicated or *partial*:
/// the true values are then the reduction of the local ones over those axes, by one operator.
class SHOAL_API Layout {
 public:
  /// `partial_op` is sum, prod, min or max.
  Layout(Mesh mesh, std::vector<Sharding> dimensions, std::vector<int> partial_axes = {},
         Reduce partial_op = Reduce::sum);

  const Mesh& mesh() const;
  const std::vector<Sharding>& dimensions() const;
  /// In ascending order.
  const std::vector<int>& partial_axes() const;
  Reduce partial_op() const;
  /// For each dimension its axes, counted from the right of the mesh, or just -1.
  std::vector<std::vector<int>> tensor_map() const;

  std::size_t hash() const;
  bool operator==(const Layout& other) const;

 private:
  struct Data;
  std::shared_ptr<const Data> data_;
};

/// A distributed tensor without its data. A rank's *local* tensor is dense and row-major, and has
/// along each dimension the indices of `intervals`, in ascending order.
struct SHOAL_API TensorSpec {
  /// Throws unless the layout fits the shape. Every function that takes a `TensorSpec` checks.
  void check() const;
  /// The global indices that `rank` holds: an interval for each segment, which may be empty.
  std::vector<Interval> intervals(int dimension, int rank) const;
  Extents local_shape(int rank) const;
  std::size_t local_count(int rank) const;
  bool operator==(const TensorSpec&) const = default;

  Extents shape;  ///< Of the whole tensor.
  Layout layout;
  DataType type = DataType::float32;
};

SHOAL_API std::string to_string(const Mesh& mesh);
SHOAL_API std::string to_string(const Layout& layout);
/// As "float32 8x16 [dp, -]".
SHOAL_API std::string to_string(const TensorSpec& tensor);

/// Draws the tensor's blocks as a grid, with the ranks that hold each.
SHOAL_API std::string draw_text(const TensorSpec& tensor);
/// The same as one SVG picture of all the tensors, each under its title if it has one.
SHOAL_API std::string draw_svg(std::span<const TensorSpec> tensors,
                               std::span<const std::string> titles = {});
/// A small shape that the layout fits, for drawing a layout that has no tensor yet.
SHOAL_API Extents example_shape(const Layout& layout);

}  // namespace shoal
