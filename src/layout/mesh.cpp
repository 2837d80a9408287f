// `Mesh`: its checks, its text form, and the coordinates and groups of its ranks.
#include <climits>
#include <numeric>

#include "base/bounds.hpp"
#include "base/hash.hpp"
#include "layout/pieces.hpp"
#include "layout/text.hpp"

namespace shoal {

using namespace layouts;

struct Mesh::Data {
  std::vector<int> shape;
  std::vector<std::string> names;
  std::vector<int> ranks;
  std::vector<int> by_rank{};  // Indices into `ranks`, sorted by the rank at each.
  std::size_t hash = 0;

  int position_of(int rank) const {
    const auto found =
        std::ranges::partition_point(by_rank, [&](int position) { return ranks[position] < rank; });
    return found != by_rank.end() && ranks[*found] == rank ? *found : -1;
  }
};

namespace {

int checked_mesh_size(const std::vector<int>& shape, const std::vector<std::string>& names) {
  if (shape.empty()) refuse("a mesh needs at least one axis.");
  if (shape.size() != names.size()) {
    refuse("a mesh with {} axes needs as many names, but has {}.", shape.size(), names.size());
  }
  std::int64_t size = 1;
  for (int axis = 0; axis < count_of(shape); ++axis) {
    const std::string& name = names[axis];
    if (!is_name(name)) {
      refuse("\"{}\" cannot name a mesh axis. Use letters, digits and _, with no digit first.",
             name);
    }
    if (std::ranges::count(names, name) > 1) refuse("the mesh axis \"{}\" is repeated.", name);
    if (shape[axis] < 1) refuse("mesh axis \"{}\" has size {}, not 1 or more.", name, shape[axis]);
    size *= shape[axis];
    if (size > detail::max_ranks) refuse("a mesh may have at most {} ranks.", detail::max_ranks);
  }
  return static_cast<int>(size);
}

int narrowed(std::int64_t value) {
  if (value > INT_MAX) refuse("{} is too large for a mesh.", value);
  return static_cast<int>(value);
}

}  // namespace

Mesh::Mesh(std::vector<int> shape, std::vector<std::string> names, std::vector<int> ranks) {
  Data data{std::move(shape), std::move(names), std::move(ranks)};
  data.by_rank.resize(checked_mesh_size(data.shape, data.names));
  std::iota(data.by_rank.begin(), data.by_rank.end(), 0);
  if (data.ranks.empty()) data.ranks = data.by_rank;
  if (data.ranks.size() != data.by_rank.size()) {
    refuse("a mesh of shape {} needs {} ranks, but lists {}.", join(data.shape, "x"),
           data.by_rank.size(), data.ranks.size());
  }
  std::ranges::sort(data.by_rank, {}, [&](int position) { return data.ranks[position]; });
  detail::Hash hash;
  for (int position = 0; position < count_of(data.ranks); ++position) {
    const int rank = data.ranks[position];
    if (rank < 0) refuse("a mesh cannot have the negative rank {}.", rank);
    if (data.position_of(rank) != position) refuse("the mesh lists rank {} twice.", rank);
    hash.add(rank);
  }
  for (const int size : data.shape) hash.add(size);
  for (const std::string& name : data.names) hash.add(name);
  data.hash = hash.value();
  data_ = std::make_shared<const Data>(std::move(data));
}

Mesh Mesh::parse(std::string_view text) {
  Scanner scanner("mesh", text);
  std::vector<int> shape;
  std::vector<std::string> names;
  std::vector<int> ranks;
  do {
    names.push_back(scanner.name());
    scanner.expect("=");
    shape.push_back(narrowed(scanner.integer()));
  } while (scanner.accept(","));
  if (scanner.accept(";")) {
    scanner.expect("ranks");
    for (const std::int64_t rank : scanner.integers()) ranks.push_back(narrowed(rank));
  }
  scanner.expect_end();
  return {std::move(shape), std::move(names), std::move(ranks)};
}

const std::vector<int>& Mesh::shape() const { return data_->shape; }
const std::vector<std::string>& Mesh::names() const { return data_->names; }
const std::vector<int>& Mesh::ranks() const { return data_->ranks; }
int Mesh::size() const { return count_of(data_->ranks); }
bool Mesh::contains(int rank) const { return data_->position_of(rank) >= 0; }
std::size_t Mesh::hash() const { return data_->hash; }

int Mesh::axis(std::string_view name) const {
  const auto found = std::find(names().begin(), names().end(), name);
  if (found == names().end()) {
    refuse("unknown mesh axis \"{}\". The mesh has {}.", name, join(names(), ", "));
  }
  return static_cast<int>(found - names().begin());
}

std::vector<int> Mesh::coordinate(int rank) const {
  int position = data_->position_of(rank);
  if (position < 0) refuse("rank {} is not in the mesh {}.", rank, to_string(*this));
  Coordinate point(shape().size());
  for (int axis = count_of(point); axis-- > 0; position /= shape()[axis]) {
    point[axis] = position % shape()[axis];
  }
  return point;
}

std::vector<int> Mesh::group(int rank, std::span<const int> axes) const {
  std::vector<int> used;
  for (const int axis : axes) add_unique_axis(*this, axis, used);
  Coordinate point = coordinate(rank);
  std::vector<int> members(shard_count(*this, used));
  for (int member = 0; member < count_of(members); ++member) {
    move_to_shard(*this, used, member, point);
    int position = 0;
    for (int axis = 0; axis < count_of(point); ++axis) {
      position = position * shape()[axis] + point[axis];
    }
    members[member] = ranks()[position];
  }
  return members;
}

bool Mesh::operator==(const Mesh& other) const {
  return data_ == other.data_ || (hash() == other.hash() && shape() == other.shape() &&
                                  names() == other.names() && ranks() == other.ranks());
}

std::string to_string(const Mesh& mesh) {
  std::string text;
  for (int axis = 0; axis < count_of(mesh.shape()); ++axis) {
    text += fmt::format("{}{}={}", axis > 0 ? ", " : "", mesh.names()[axis], mesh.shape()[axis]);
  }
  const std::vector<int>& ranks = mesh.ranks();
  const bool plain = std::ranges::is_sorted(ranks) && ranks.back() == mesh.size() - 1;
  return plain ? text : fmt::format("{}; ranks({})", text, join(ranks, " "));
}

}  // namespace shoal
