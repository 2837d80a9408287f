// Conversions and the norm, on every instruction set.
#include <cstring>

#include "kernels/instruction_sets.hpp"
#include "kernels/reference.hpp"

namespace shoal::test {
namespace {

using Rows = InstructionSetTest;
INSTANTIATE_TEST_SUITE_P(, Rows, Rows::all(), Rows::name);

TEST_P(Rows, WidenEveryHalfAndNarrowToTheNearest) {
  for (const DataType type : {DataType::float16, DataType::bfloat16}) {
    const HalfTable& table = HalfTable::of(type);
    const detail::RowKernels& rows = kernels().rows[static_cast<int>(type)];
    // No multiple of any vector.
    std::vector<std::uint16_t> halves(65536 + 7);
    for (std::size_t i = 0; i < halves.size(); ++i) halves[i] = static_cast<std::uint16_t>(i);
    std::vector<float> wide(halves.size());
    rows.widen(reinterpret_cast<std::byte*>(halves.data()), wide.data(), wide.size());
    for (std::size_t i = 0; i < wide.size(); ++i) {
      const float expected = table.value(halves[i]);
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(wide[i]) : wide[i] == expected) << i;
      // Ties of both types, their neighbours, and NaNs whose payload would carry.
      constexpr std::uint32_t nudges[] = {0, 0xfff, 0x1000, 0x1001, 0x7fff, 0x8000, 0xffff};
      wide[i] = std::bit_cast<float>(std::bit_cast<std::uint32_t>(wide[i]) | nudges[i % 7]);
    }
    wide.back() = std::bit_cast<float>(0x7fffffff);
    rows.narrow(wide.data(), reinterpret_cast<std::byte*>(halves.data()), wide.size());
    for (std::size_t i = 0; i < wide.size(); ++i) ASSERT_EQ(halves[i], table.nearest(wide[i])) << i;
  }
}

TEST_P(Rows, NormHasTheBitsOfItsDefinition) {
  for (const std::size_t count : {1, 63, 64, 200, 4099}) {
    std::vector<float> row(count);
    std::vector<float> weight(count);
    std::vector<float> sums(64);
    for (std::size_t i = 0; i < count; ++i) {
      row[i] = std::sin(static_cast<float>(i + 1));
      weight[i] = std::cos(static_cast<float>(i));
      const volatile float square = row[i] * row[i];
      sums[i % 64] += square;
    }
    for (std::size_t half = 32; half > 0; half /= 2) {
      for (std::size_t i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    const float scale = 1 / std::sqrt(sums[0] / static_cast<float>(count) + 1e-5F);
    std::vector<float> expected(count);
    for (std::size_t i = 0; i < count; ++i) expected[i] = row[i] * scale * weight[i];
    kernels().rms_norm(row.data(), weight.data(), count, 1e-5F);
    EXPECT_TRUE(row == expected) << count;
  }
}

}  // namespace
}  // namespace shoal::test
