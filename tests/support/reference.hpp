// What ranks contribute and what its reduction must be, computed with none of the library's code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "shoal/types.hpp"

namespace shoal::test {

enum class Floats : bool {
  // Values whose rounding shows the order of a reduction, with NaN, infinities and both zeros.
  any,
  // Values that are rounded only at the end, for algorithms that may take any order.
  exact,
};

std::uint64_t mix(std::uint64_t a, std::uint64_t b = 0, std::uint64_t c = 0);

// Reduces one element of each rank, given as bits, in rank order.
std::uint64_t reduce_element(DataType type, Reduce op, const std::vector<std::uint64_t>& elements);

// An endless sequence of elements for each rank, and one for their reduction. They repeat, so that
// large buffers are cheap to fill and check; the period is prime, so that no chunk is a multiple.
class Sequences {
 public:
  static constexpr int reduced = -1;

  // Valid for the life of the calling thread.
  static const Sequences& of(DataType type, Reduce op, int ranks, Floats floats);
  Sequences(DataType type, Reduce op, int ranks, Floats floats);

  // `source` is a rank, or `reduced`.
  void write(int source, std::size_t position, std::size_t count, std::byte* to) const;

 private:
  std::size_t width_;
  std::vector<std::vector<std::byte>> periods_;
};

}  // namespace shoal::test
