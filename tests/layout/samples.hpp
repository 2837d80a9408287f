// Seeded meshes, shapes and layouts, and tensors as plain lists of doubles.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "shoal/sharded.hpp"
#include "support/ranks.hpp"

namespace shoal::test {

// 2, 3, 4, 2x2, 2x3, 2x2x2, and one with an axis of size 1 and its ranks out of order.
std::vector<Mesh> sample_meshes();
// Runs `body` on a thread for each rank of each sample mesh.
void on_meshes(const std::function<void(MeshCommunicator&)>& body);

// Ranks that start from the same seed draw the same values.
class LayoutRandom {
 public:
  explicit LayoutRandom(std::uint64_t seed) : state_(seed) {}

  int below(std::int64_t limit);
  template <class T>
  T among(const std::vector<T>& choices) {
    return choices[below(static_cast<std::int64_t>(choices.size()))];
  }
  // With lengths of 1, primes, fewer than there are shards, and now and then 0.
  Extents shape(int rank);
  // With axes in any order, cuts, segments and, if there are `ops`, partial values.
  Layout layout(const Mesh& mesh, const Extents& shape, const std::vector<Reduce>& ops = {});

 private:
  Extents points(int count, std::int64_t start, std::int64_t stop);

  std::uint64_t state_;
};

std::int64_t count_in(const Extents& shape);
// The position in the whole tensor of each element of the rank's local one.
std::vector<std::int64_t> positions_of(const TensorSpec& tensor, int rank);
std::vector<double> part_of(const std::vector<double>& whole, const TensorSpec& tensor, int rank);

// Elements of int32, int64 or a float type.
struct Encoded {
  Encoded(const std::vector<double>& values, DataType type);
  Input input() const { return {bytes.data(), bytes.size() / size_of(type), type}; }

  DataType type;
  std::vector<std::byte> bytes;
};
std::vector<double> decoded(Input elements);

}  // namespace shoal::test
