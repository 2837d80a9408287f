// `Layout` and `TensorSpec`: their checks, their text form, and each rank's part of a tensor.
#include <numeric>

#include "base/hash.hpp"
#include "layout/pieces.hpp"
#include "layout/text.hpp"

namespace shoal {

using namespace layouts;

struct Layout::Data {
  Mesh mesh;
  std::vector<Sharding> dimensions;
  std::vector<int> partial_axes;
  Reduce partial_op;
  std::size_t hash;
};

namespace {

// The least length that the dimension can have.
std::int64_t covered_length(const Sharding& sharding) {
  if (sharding.segments.empty()) return sharding.cuts.empty() ? 0 : sharding.cuts.back();
  return std::accumulate(sharding.segments.begin(), sharding.segments.end(), std::int64_t{0});
}

void check_sharding(const Mesh& mesh, const Sharding& sharding, int dimension) {
  if (sharding.segments.empty() && sharding.cuts.empty()) return;
  if (sharding.axes.empty()) {
    refuse("dimension {} has cuts or segments, but no mesh axis to shard them over.", dimension);
  }
  std::int64_t total = 0;
  for (const std::int64_t length : sharding.segments) {
    if (length < 0 || length > max_elements - total) {
      refuse("dimension {} cannot have a segment of length {}.", dimension, length);
    }
    total += length;
  }
  if (sharding.cuts.empty()) return;
  const int shards = shard_count(mesh, sharding.axes);
  const std::size_t needed = std::max<std::size_t>(sharding.segments.size(), 1) * (shards - 1);
  if (sharding.cuts.size() != needed) {
    refuse("dimension {} has {} shards, which takes {} cuts, but it has {}.", dimension, shards,
           needed, sharding.cuts.size());
  }
  if (!std::ranges::is_sorted(Pieces::of(mesh, sharding, max_elements).bounds)) {
    refuse("the cuts of dimension {} must ascend from 0, each within its segment, but are {}.",
           dimension, join(sharding.cuts, " "));
  }
}

Axes read_axes(const Mesh& mesh, Scanner& scanner) {
  Axes axes;
  do {
    axes.push_back(mesh.axis(scanner.name()));
  } while (scanner.accept("+"));
  return axes;
}

Sharding read_sharding(const Mesh& mesh, Scanner& scanner) {
  if (scanner.accept("-")) return {};
  if (!scanner.at_name()) scanner.expected("a mesh axis or \"-\"");
  Sharding sharding{read_axes(mesh, scanner)};
  if (scanner.accept_word("segments")) sharding.segments = scanner.integers();
  if (scanner.accept_word("cuts")) sharding.cuts = scanner.integers();
  return sharding;
}

}  // namespace

Layout::Layout(Mesh mesh, std::vector<Sharding> dimensions, std::vector<int> partial_axes,
               Reduce partial_op) {
  if (!has(partial_ops, partial_op)) refuse("partial values are reduced by sum, prod, min or max.");
  if (partial_axes.empty()) partial_op = Reduce::sum;
  std::ranges::sort(partial_axes);
  detail::Hash hash;
  hash.add(mesh.hash()).add(dimensions.size()).add(static_cast<int>(partial_op));
  Axes used;
  for (int dimension = 0; dimension < count_of(dimensions); ++dimension) {
    const Sharding& sharding = dimensions[dimension];
    for (const int axis : sharding.axes) add_unique_axis(mesh, axis, used);
    check_sharding(mesh, sharding, dimension);
    hash.add(sharding.axes.size()).add(sharding.segments.size());
    for (const std::int64_t length : sharding.segments) hash.add(length);
    for (const std::int64_t cut : sharding.cuts) hash.add(cut);
  }
  for (const int axis : partial_axes) add_unique_axis(mesh, axis, used);
  for (const int axis : used) hash.add(axis);
  data_ = std::make_shared<const Data>(Data{std::move(mesh), std::move(dimensions),
                                            std::move(partial_axes), partial_op, hash.value()});
}

const Mesh& Layout::mesh() const { return data_->mesh; }
const std::vector<Sharding>& Layout::dimensions() const { return data_->dimensions; }
const std::vector<int>& Layout::partial_axes() const { return data_->partial_axes; }
Reduce Layout::partial_op() const { return data_->partial_op; }
std::size_t Layout::hash() const { return data_->hash; }

std::vector<std::vector<int>> Layout::tensor_map() const {
  std::vector<std::vector<int>> map;
  for (const Sharding& sharding : dimensions()) {
    Axes& entry = map.emplace_back(sharding.axes);
    for (int& axis : entry) axis = count_of(mesh().shape()) - 1 - axis;
    if (entry.empty()) entry.push_back(-1);
  }
  return map;
}

bool Layout::operator==(const Layout& other) const {
  return data_ == other.data_ ||
         (hash() == other.hash() && mesh() == other.mesh() && dimensions() == other.dimensions() &&
          partial_axes() == other.partial_axes() && partial_op() == other.partial_op());
}

Layout Mesh::layout(std::string_view text) const {
  Scanner scanner("layout", text);
  const bool bracketed = scanner.accept("[");
  std::vector<Sharding> dimensions;
  if (!scanner.at_end() && !scanner.at(";") && !scanner.at("]")) {
    do {
      dimensions.push_back(read_sharding(*this, scanner));
    } while (scanner.accept(","));
  }
  Axes partial;
  std::optional<Reduce> op;
  if (scanner.accept(";")) {
    op = scanner.accept_partial_op();
    if (!op) scanner.expected("sum, prod, min or max");
    scanner.expect("(");
    partial = read_axes(*this, scanner);
    scanner.expect(")");
  }
  if (bracketed) scanner.expect("]");
  scanner.expect_end();
  return {*this, std::move(dimensions), std::move(partial), op.value_or(Reduce::sum)};
}

std::string to_string(const Layout& layout) {
  std::string text;
  for (const Sharding& sharding : layout.dimensions()) {
    if (!text.empty()) text += ", ";
    text += sharding.axes.empty() ? "-" : axes_text(layout.mesh(), sharding.axes);
    if (!sharding.segments.empty()) text += " segments(" + join(sharding.segments, " ") + ")";
    if (!sharding.cuts.empty()) text += " cuts(" + join(sharding.cuts, " ") + ")";
  }
  if (layout.partial_axes().empty()) return text;
  return fmt::format("{}; {}({})", text, to_string(layout.partial_op()),
                     axes_text(layout.mesh(), layout.partial_axes()));
}

std::string to_string(const TensorSpec& tensor) {
  return fmt::format("{} {} [{}]", to_string(tensor.type), shape_text(tensor.shape),
                     to_string(tensor.layout));
}

Extents example_shape(const Layout& layout) {
  Extents shape;
  for (const Sharding& sharding : layout.dimensions()) {
    const int shards = shard_count(layout.mesh(), sharding.axes);
    const std::int64_t covered = covered_length(sharding);
    if (!sharding.segments.empty()) {
      shape.push_back(covered);
    } else if (!sharding.cuts.empty()) {
      shape.push_back(covered + divide_up(covered + 1, shards));
    } else {
      shape.push_back(std::max(2 * shards, 4));
    }
  }
  return shape;
}

void TensorSpec::check() const {
  if (static_cast<int>(type) >= data_type_count) {
    refuse("{} is not a data type.", static_cast<int>(type));
  }
  if (layout.dimensions().size() != shape.size()) {
    refuse(
        "the layout [{}] has {} dimensions, but the tensor ({}) has {}. Give one entry for each.",
        to_string(layout), layout.dimensions().size(), shape_text(shape), shape.size());
  }
  element_count(shape);
  for (int dimension = 0; dimension < count_of(shape); ++dimension) {
    const Sharding& sharding = layout.dimensions()[dimension];
    const std::int64_t covered = covered_length(sharding);
    if (sharding.segments.empty() ? covered > shape[dimension] : covered != shape[dimension]) {
      refuse("dimension {} has length {}, but in the layout [{}] its {} reach {}.", dimension,
             shape[dimension], to_string(layout), sharding.segments.empty() ? "cuts" : "segments",
             covered);
    }
  }
}

std::vector<Interval> TensorSpec::intervals(int dimension, int rank) const {
  check();
  if (dimension < 0 || dimension >= count_of(shape)) {
    refuse("dimension {} is out of range for a tensor with {} dimensions.", dimension,
           shape.size());
  }
  const Mesh& mesh = layout.mesh();
  const Pieces pieces = Pieces::of(*this, dimension);
  std::vector<Interval> held;
  int index = shard_at(mesh, layout.dimensions()[dimension].axes, mesh.coordinate(rank));
  for (; index < pieces.count(); index += pieces.shards) held.push_back(pieces.piece(index));
  return held;
}

Extents TensorSpec::local_shape(int rank) const {
  check();
  const Coordinate coordinate = layout.mesh().coordinate(rank);
  Extents local = shape;
  for (int dimension = 0; dimension < count_of(shape); ++dimension) {
    const Axes& axes = layout.dimensions()[dimension].axes;
    if (axes.empty()) continue;
    local[dimension] =
        Pieces::of(*this, dimension).length(shard_at(layout.mesh(), axes, coordinate));
  }
  return local;
}

std::size_t TensorSpec::local_count(int rank) const { return element_count(local_shape(rank)); }

}  // namespace shoal
