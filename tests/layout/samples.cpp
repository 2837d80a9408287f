#include "layout/samples.hpp"

#include <algorithm>
#include <numeric>

namespace shoal::test {
namespace {

template <class Use>
void with_element_type(DataType type, const Use& use) {
  switch (type) {
    case DataType::int32: return use(std::int32_t{}, 0.0);
    case DataType::int64: return use(std::int64_t{}, 0.0);
    case DataType::float16: return use(Float16{}, 0.0F);
    case DataType::bfloat16: return use(BFloat16{}, 0.0F);
    case DataType::float32: return use(0.0F, 0.0);
    default: return use(0.0, 0.0);
  }
}

}  // namespace

std::vector<Mesh> sample_meshes() {
  std::vector<Mesh> meshes;
  for (const char* text : {"x=2", "x=3", "x=4", "x=2, y=2", "x=2, y=3", "x=2, y=2, z=2",
                           "x=2, y=1, z=2; ranks(2 0 3 1)"}) {
    meshes.push_back(Mesh::parse(text));
  }
  return meshes;
}

void on_meshes(const std::function<void(MeshCommunicator&)>& body) {
  for (const Mesh& mesh : sample_meshes()) {
    on_threads(mesh.size(), [&](const Communicator& world) {
      MeshCommunicator ranks(world, mesh);
      body(ranks);
    });
  }
}

int LayoutRandom::below(std::int64_t limit) {
  state_ = state_ * 6364136223846793005 + 1442695040888963407;
  return static_cast<int>((state_ >> 33) % limit);
}

Extents LayoutRandom::shape(int rank) {
  Extents lengths(rank);
  for (std::int64_t& length : lengths)
    length = below(40) == 0 ? 0 : among<int>({1, 2, 3, 5, 7, 8, 12});
  return lengths;
}

Extents LayoutRandom::points(int count, std::int64_t start, std::int64_t stop) {
  Extents all(count);
  for (std::int64_t& point : all) point = start + below(stop - start + 1);
  std::sort(all.begin(), all.end());
  return all;
}

Layout LayoutRandom::layout(const Mesh& mesh, const Extents& shape,
                            const std::vector<Reduce>& ops) {
  const int rank = static_cast<int>(shape.size());
  std::vector<Sharding> dimensions(rank);
  std::vector<int> partial;
  for (int axis = 0; axis < static_cast<int>(mesh.shape().size()); ++axis) {
    const int use = below(rank + (ops.empty() ? 1 : 2));
    if (use > rank) partial.push_back(axis);
    if (use >= rank) continue;
    std::vector<int>& axes = dimensions[use].axes;
    axes.insert(axes.begin() + below(static_cast<std::int64_t>(axes.size()) + 1), axis);
  }
  for (int dimension = 0; dimension < rank; ++dimension) {
    Sharding& sharding = dimensions[dimension];
    if (sharding.axes.empty()) continue;
    int shards = 1;
    for (const int axis : sharding.axes) shards *= mesh.shape()[axis];
    const bool cut = below(4) == 0;
    Extents stops = points(below(4) == 0 ? 1 + below(2) : 0, 0, shape[dimension]);
    stops.push_back(shape[dimension]);
    std::int64_t start = 0;
    for (const std::int64_t stop : stops) {
      if (stops.size() > 1) sharding.segments.push_back(stop - start);
      for (const std::int64_t point : points(cut ? shards - 1 : 0, start, stop))
        sharding.cuts.push_back(point);
      start = stop;
    }
  }
  return {mesh, dimensions, partial, ops.empty() ? Reduce::sum : among(ops)};
}

std::int64_t count_in(const Extents& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

std::vector<std::int64_t> positions_of(const TensorSpec& tensor, int rank) {
  std::vector<std::int64_t> positions = {0};
  for (int dimension = 0; dimension < static_cast<int>(tensor.shape.size()); ++dimension) {
    const std::vector<Interval> held = tensor.intervals(dimension, rank);
    std::vector<std::int64_t> finer;
    for (const std::int64_t position : positions) {
      for (const auto [start, stop] : held) {
        for (std::int64_t i = start; i < stop; ++i)
          finer.push_back(position * tensor.shape[dimension] + i);
      }
    }
    positions = std::move(finer);
  }
  return positions;
}

std::vector<double> part_of(const std::vector<double>& whole, const TensorSpec& tensor, int rank) {
  std::vector<double> part;
  for (const std::int64_t position : positions_of(tensor, rank)) part.push_back(whole.at(position));
  return part;
}

Encoded::Encoded(const std::vector<double>& values, DataType type)
    : type(type), bytes(values.size() * size_of(type)) {
  with_element_type(type, [&]<class T, class Via>(T, Via) {
    auto* to = reinterpret_cast<T*>(bytes.data());
    for (const double value : values) *to++ = static_cast<T>(static_cast<Via>(value));
  });
}

std::vector<double> decoded(Input elements) {
  std::vector<double> values(elements.count);
  with_element_type(elements.type, [&]<class T, class Via>(T, Via) {
    const auto* from = static_cast<const T*>(elements.data);
    for (double& value : values) value = static_cast<Via>(*from++);
  });
  return values;
}

}  // namespace shoal::test
