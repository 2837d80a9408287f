#include "kernels/weighted_sum.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "kernels/instruction_sets.hpp"

namespace shoal::test {
namespace {

// Stores `value` one byte off alignment, and returns what was stored.
float store_element(DataType type, float value, std::vector<std::byte>& row, std::size_t index) {
  if (std::isnan(value)) value = std::bit_cast<float>(0x7fc00000U);
  std::byte* const to = &row[1 + index * size_of(type)];
  const auto store = [&](auto stored) {
    std::memcpy(to, &stored, sizeof(stored));
    return static_cast<float>(stored);
  };
  if (type == DataType::float16) return store(Float16(value));
  return type == DataType::bfloat16 ? store(BFloat16(value)) : store(value);
}

using WeightedSums = InstructionSetTest;

TEST_P(WeightedSums, HaveTheBitsOfAScalarLoop) {
  std::mt19937 random(5);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  const auto draw = [&] {
    constexpr float special[] = {INFINITY, -INFINITY, NAN, -0.0F, 1e-40F, 6e4F};
    const float usual = std::normal_distribution<float>()(random);
    return random() % 40 == 0 ? special[random() % std::size(special)] : usual;
  };
  for (int round = 0; round < 600; ++round) {
    const DataType type =
        std::array{DataType::float16, DataType::bfloat16, DataType::float32}.at(round % 3);
    const std::size_t count = random() % 200;
    std::vector<std::vector<std::byte>> memory(random() % 6);
    std::vector<detail::WeightedRow> rows;
    std::vector sums(count, memory.empty() ? 0.0F : -0.0F);
    for (std::vector<std::byte>& row : memory) {
      const DataType stored = random() % 3 == 0 ? DataType::float32 : type;
      row.resize(1 + count * size_of(stored));
      rows.push_back({row.data() + 1, draw(), stored != type});
      for (std::size_t i = 0; i < count; ++i) {
        // Volatile, so that the compiler cannot fuse the product with the sum.
        const volatile float product = rows.back().weight * store_element(stored, draw(), row, i);
        sums[i] += product;
      }
    }
    const DataType result = round % 2 == 0 ? DataType::float32 : type;
    std::vector<std::byte> expected(2 + count * size_of(result));
    std::vector<std::byte> found = expected;
    for (std::size_t i = 0; i < count; ++i) store_element(result, sums[i], expected, i);
    hwy::SetSupportedTargetsForTest(GetParam());
    const detail::WeightedSumKernel add = detail::best_weighted_sum(type);
    hwy::SetSupportedTargetsForTest(0);
    add({rows, found.data() + 1, result != type, count});
    ASSERT_EQ(found, expected) << "round " << round;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, WeightedSums, InstructionSetTest::all(), InstructionSetTest::name);

}  // namespace
}  // namespace shoal::test
