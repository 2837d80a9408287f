// The products of few rows, on every instruction set, against sums in float64.
#include "kernels/thin_gemm.hpp"

#include <cmath>
#include <cstring>
#include <random>

#include "kernels/instruction_sets.hpp"
#include "kernels/reference.hpp"

namespace shoal::test {
namespace {

class ThinProduct : public InstructionSetTest {
 protected:
  // Small integers, so that every sum is exact. NaN fills all gaps, and would show if it were used.
  static void check(DataType type, bool is_transposed, std::size_t rows, std::size_t inner,
                    std::size_t columns) {
    hwy::SetSupportedTargetsForTest(GetParam());
    const detail::ThinGemmKernels& thin = detail::best_thin_gemm_kernels(type);
    hwy::SetSupportedTargetsForTest(0);
    std::mt19937 random(rows + inner + columns);
    const auto any_code = [&] { return static_cast<int>(random() % 256) - 128; };
    constexpr std::size_t stride = 3 * detail::thin_gemm_padding;
    std::vector<float> left(rows * stride, NAN), sums(rows * stride, NAN);
    std::vector<std::byte> right(stride * stride * size_of(type), std::byte{0xff});
    std::vector<double> expected(rows * columns);
    for (std::size_t i = 0; i < rows * inner; ++i) {
      left[i / inner * stride + i % inner] = static_cast<float>(any_code());
    }
    for (std::size_t i = 0; i < expected.size(); ++i) {
      expected[i] = sums[i / columns * stride + i % columns] = static_cast<float>(any_code());
    }
    for (std::size_t k = 0; k < inner; ++k) {
      for (std::size_t column = 0; column < columns; ++column) {
        const int value = any_code();
        const int bits =
            type == DataType::int8 ? value : HalfTable::of(type).nearest(static_cast<float>(value));
        const std::size_t index = is_transposed ? column * stride + k : k * stride + column;
        std::memcpy(&right[index * size_of(type)], &bits, size_of(type));
        for (std::size_t row = 0; row < rows; ++row) {
          expected[row * columns + column] += double{left[row * stride + k]} * value;
        }
      }
    }
    for (std::size_t row = 0; is_transposed && row < rows; ++row) {
      thin.arrange(&left[row * stride], inner);
    }
    (is_transposed ? thin.multiply_transposed : thin.multiply)(
        {rows, inner, columns, left.data(), stride, right.data(), stride, sums.data(), stride});
    for (std::size_t i = 0; i < expected.size(); ++i) {
      ASSERT_EQ(sums[i / columns * stride + i % columns], expected[i])
          << "element " << i << " of " << rows << "x" << inner << "x" << columns << " in "
          << to_string(type) << (is_transposed ? ", transposed" : "");
    }
  }
};

TEST_P(ThinProduct, IsExactAtAwkwardSizes) {
  for (const DataType type : {DataType::float16, DataType::bfloat16, DataType::int8}) {
    for (const bool is_transposed : {false, true}) {
      for (const std::size_t rows : {1, 2, 3, 4, 9}) {
        for (const std::size_t inner : {1, 32, 75}) {
          for (const std::size_t columns : {1, 32, 75}) {
            check(type, is_transposed, rows, inner, columns);
          }
        }
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, ThinProduct, InstructionSetTest::all(), InstructionSetTest::name);

}  // namespace
}  // namespace shoal::test
