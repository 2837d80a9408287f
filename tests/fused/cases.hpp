// Each fused call against a float64 reference that uses none of the library's code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "support/ranks.hpp"

namespace shoal::test {

// The largest relative error of one rounding.
double rounding_of(DataType type);

// Reproducible values in (-2, 2), which every float type holds and adds up without rounding.
std::vector<double> values(std::uint64_t seed, std::size_t count);

// Elements of a float type, with markers on both sides.
class Array {
 public:
  // Shared memory lets other processes read it directly.
  Array(DataType type, std::span<const double> values, bool shared = false);
  // Filled with NaN.
  Array(DataType type, std::size_t count, bool shared = false);

  Output part(std::size_t first, std::size_t count) const;
  Output all() const { return part(0, count_); }
  std::vector<std::byte> bytes() const;
  // Each element is off by no more than one rounding, and its entry in `slack` if there is any.
  testing::AssertionResult holds(std::span<const double> expected,
                                 std::span<const double> slack = {}) const;

 private:
  DataType type_;
  std::size_t count_;
  std::shared_ptr<std::byte> memory_;
};

struct Variant {
  DataType type = DataType::float32;
  bool second_output = true;
  bool in_place = false;  // For a product: a transposed right matrix and a bias, too.
  bool shared = false;
};
struct Sizes {
  std::size_t rows;
  std::size_t inner;
  std::size_t columns;
};

// Each returns the bytes of its result.
std::vector<std::byte> check_all_gather_add(const Communicator& group, std::size_t count,
                                            Variant variant);
std::vector<std::byte> check_add_rms_norm(const Communicator& group, std::size_t rows,
                                          std::size_t columns, Variant variant);
// For reduce_scatter, `sizes.rows` is what each rank gets.
std::vector<std::byte> check_matmul(const Communicator& group, Collective collective, Sizes sizes,
                                    Variant variant);

// Skips the test, except in CI.
#define NEED_ONEDNN()                                               \
  if (!has_matmul()) {                                              \
    ASSERT_EQ(std::getenv("CI"), nullptr) << "CI needs oneDNN";     \
    GTEST_SKIP() << "the matrix fusions need oneDNN (libdnnl-dev)"; \
  }

}  // namespace shoal::test
