// The 8-bit formats, on every instruction set, against a search for the nearest code.
#include "kernels/quantize.hpp"

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "kernels/instruction_sets.hpp"

namespace shoal::test {
namespace {

using detail::block_values;
using FloatLimits = std::numeric_limits<float>;
using Codes = std::vector<std::byte>;

// A format, as the values of its codes from 0 upward.
struct CodeTable {
  explicit CodeTable(Quantization format) : format(format) {
    for (int code = 0; code < (format == Quantization::int8 ? 128 : 127); ++code) {
      const double e4m3 = code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
      values.push_back(static_cast<float>(format == Quantization::int8 ? code : e4m3));
    }
  }

  std::byte nearest(float quotient) const {
    const float size = std::min(std::abs(quotient), values.back());
    auto code = std::ranges::lower_bound(values, size) - values.begin();
    if (code > 0) {
      const float middle = (values[code - 1] + values[code]) / 2;
      if (size < middle || (size == middle && code % 2 == 1)) --code;
    }
    if (std::signbit(quotient)) code = format == Quantization::int8 ? -code : code + 128;
    return static_cast<std::byte>(code);
  }

  Quantization format;
  std::vector<float> values;
};

class Quantize : public InstructionSetTest {
 protected:
  template <class Check>
  static void for_each_format(Check check) {
    for (const Quantization format : {Quantization::int8, Quantization::fp8}) {
      SCOPED_TRACE(to_string(format));
      hwy::SetSupportedTargetsForTest(GetParam());
      const detail::QuantizeKernels& kernels = detail::best_quantize_kernels(format);
      hwy::SetSupportedTargetsForTest(0);
      check(kernels, CodeTable(format));
    }
  }

  // Of all sizes up to `largest`, which is among them.
  std::vector<float> random_values(std::size_t count, float largest) {
    std::vector<float> values(count);
    for (float& value : values) {
      const int shift = random_() % 2 == 0 ? 0 : static_cast<int>(random_() % 20);
      value = largest * std::ldexp(std::uniform_real_distribution<float>(-1, 1)(random_), -shift);
    }
    if (count != 0) values[random_() % count] = random_() % 2 == 0 ? largest : -largest;
    return values;
  }

 private:
  std::mt19937 random_{17};
};
INSTANTIATE_TEST_SUITE_P(, Quantize, Quantize::all(), Quantize::name);

void expect_row(const detail::QuantizeKernels& kernels, const CodeTable& table,
                const std::vector<float>& values, const std::vector<float>& factors = {}) {
  std::vector<float> row = values;
  float largest = 0;
  for (std::size_t i = 0; i < row.size(); ++i) {
    if (!factors.empty()) row[i] *= factors[i];
    largest = std::max(largest, std::abs(row[i]));
  }
  const double exact = static_cast<double>(largest) / table.values.back();
  const float scale = exact < FloatLimits::min()
                          ? static_cast<float>(std::ceil(exact * 0x1p149) * 0x1p-149)
                          : largest / table.values.back();
  Codes expected;
  for (const float value : row)
    expected.push_back(table.nearest(scale == 0 ? value : value / scale));
  Codes codes(row.size());
  std::fesetround(FE_UPWARD);
  const float found = kernels.row(values.data(), factors.empty() ? nullptr : factors.data(),
                                  codes.data(), row.size());
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(found, scale);
  EXPECT_TRUE(codes == expected) << row.size() << " values up to " << largest;
}

constexpr float magnitudes[] = {0, 0x1p-149F, 0x1.7cp-142F,      3e-41F, 1.4e-36F, 6e-36F, 0.37F,
                                1, 9e20F,     FloatLimits::max()};

TEST_P(Quantize, RowsRoundTiesToEven) {
  for_each_format([](const auto& kernels, const CodeTable& table) {
    std::vector<float> row{table.values.back(), -0.0F};
    for (std::size_t code = 1; code < table.values.size(); ++code) {
      const float tie = (table.values[code - 1] + table.values[code]) / 2;
      for (const float value : {std::nextafter(tie, 0.0F), tie, std::nextafter(tie, 1e3F)}) {
        row.insert(row.end(), {value, -value});
      }
    }
    expect_row(kernels, table, row);
    // Here a product with the scale's reciprocal would round some the other way.
    expect_row(kernels, table, row, std::vector(row.size(), 0.7F));
  });
}

TEST_P(Quantize, RowsOfAnyLengthAndSizeHaveTheBitsOfTheirDefinition) {
  for_each_format([&](const auto& kernels, const CodeTable& table) {
    for (const std::size_t count : {0, 1, 3, 16, 17, 63, 1000}) {
      for (const float largest : magnitudes) {
        expect_row(kernels, table, random_values(count, largest));
        expect_row(kernels, table, random_values(count, largest), random_values(count, 1));
      }
    }
  });
}

TEST_P(Quantize, ARowThatIsNotFiniteHasAScaleOfNanAndCodesOfZero) {
  for_each_format([&](const auto& kernels, const CodeTable& /*table*/) {
    // The last is finite until it meets its factor.
    for (const float odd : {FloatLimits::quiet_NaN(), -FloatLimits::infinity(), 3e38F}) {
      for (const std::size_t at : {0, 20, 34}) {
        std::vector<float> row = random_values(35, 1);
        row[at] = odd;
        Codes codes(35, std::byte{1});
        const std::vector factors(35, 2.0F);
        EXPECT_TRUE(std::isnan(kernels.row(row.data(), factors.data(), codes.data(), 35)));
        EXPECT_TRUE(codes == Codes(35));
      }
    }
  });
}

// Goes through buffers that are misaligned, and end where their allocations do.
std::vector<float> round_trip(const detail::QuantizeKernels& kernels, std::vector<float> values,
                              const std::vector<float>& sums = {}) {
  Codes floats(1 + values.size() * sizeof(float));
  Codes blocks(1 + detail::encoded_bytes(values.size()));
  std::memcpy(&floats[1], values.data(), floats.size() - 1);
  std::fesetround(FE_DOWNWARD);
  kernels.encode(&floats[1], &blocks[1], values.size());
  std::ranges::copy(std::as_bytes(std::span(sums)), &floats[1]);
  (sums.empty() ? kernels.decode : kernels.accumulate)(&blocks[1], &floats[1], values.size());
  std::fesetround(FE_TONEAREST);
  std::memcpy(values.data(), &floats[1], floats.size() - 1);
  return values;
}

void expect_block(const CodeTable& table, std::span<const float> values, const float* found) {
  double largest = 0;
  for (const float value : values) {
    if (std::isfinite(value)) largest = std::max<double>(largest, std::abs(value));
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!std::isfinite(values[i])) {
      const float kept = std::isnan(values[i]) ? FloatLimits::quiet_NaN() : values[i];
      ASSERT_EQ(std::bit_cast<std::uint32_t>(found[i]), std::bit_cast<std::uint32_t>(kept));
      continue;
    }
    const double step = table.format == Quantization::int8
                            ? largest / 252
                            : std::max(std::abs(values[i]) / 16.0, largest / 416 / 1024);
    ASSERT_NEAR(found[i], values[i], step * 1.0001 + 0x1p-149) << i << " beside " << largest;
    ASSERT_TRUE(std::abs(found[i]) <= largest || largest < 1e-35);
  }
}

TEST_P(Quantize, BlocksComeBackWithinHalfAStepAndKeepWhatIsNotFinite) {
  constexpr float odd[] = {FloatLimits::infinity(), -FloatLimits::infinity(),
                           -FloatLimits::quiet_NaN()};
  for_each_format([&](const auto& kernels, const CodeTable& table) {
    for (const std::size_t count : {1, 127, 128, 129, 700}) {
      for (const float largest : magnitudes) {
        std::vector<float> values = random_values(count, largest);
        for (const bool has_odd : {false, true}) {
          for (std::size_t at = 0; has_odd && at < count; at += at < 20 ? 7 : 333) {
            values[at] = odd[at % 3];
          }
          const std::vector<float> found = round_trip(kernels, values);
          for (std::size_t at = 0; at < count; at += block_values) {
            expect_block(table, {&values[at], std::min(block_values, count - at)}, &found[at]);
          }
          const std::vector<float> addends = random_values(count, largest);
          const std::vector<float> sums = round_trip(kernels, values, addends);
          for (std::size_t i = 0; i < count; ++i) {
            ASSERT_TRUE(std::isnan(found[i]) ? std::isnan(sums[i])
                                             : sums[i] == found[i] + addends[i]);
          }
        }
      }
    }
  });
}

TEST_P(Quantize, BlocksKeepEveryValueThatHasACode) {
  for_each_format([](const auto& kernels, const CodeTable& table) {
    std::vector<float> values;
    for (const float sign : {0.25F, -8.0F}) {
      for (const float value : table.values) values.push_back(sign * value);
      values.resize((values.size() + block_values - 1) / block_values * block_values);
    }
    EXPECT_TRUE(round_trip(kernels, values) == values);
  });
}

}  // namespace
}  // namespace shoal::test
