#include "fused/scaled_cases.hpp"

#include <bit>
#include <cmath>
#include <random>

#include "kernels/reference.hpp"
#include "support/reference.hpp"

namespace shoal::test {
namespace {

constexpr std::array float_types{DataType::float16, DataType::bfloat16, DataType::float32};

// Values that their type holds exactly, and the bytes that hold them.
struct Operand {
  Operand() = default;
  Operand(DataType type, std::vector<double> exact) : type(type), exact(std::move(exact)) {
    for (const double value : this->exact) {
      const auto real = static_cast<float>(value);
      std::uint64_t bits = std::bit_cast<std::uint32_t>(real);
      if (type == DataType::int8 || type == DataType::int32)
        bits = static_cast<std::int64_t>(value);
      if (size_of(type) == 2) bits = HalfTable::of(type).nearest(real);
      if (type == DataType::int64) bits |= std::uint64_t{1} << 46;  // The upper half is ignored.
      const auto* first = reinterpret_cast<const std::byte*>(&bits);
      bytes.insert(bytes.end(), first, first + size_of(type));
    }
  }

  Input input() const { return {bytes.data(), exact.size(), type}; }
  double at(std::size_t index, double absent) const {
    return exact.empty() ? absent : exact[exact.size() == 1 ? 0 : index];
  }

  DataType type = DataType::float32;
  std::vector<double> exact;
  std::vector<std::byte> bytes;
};

// One rank's arguments. All ranks make the same choices, but have values of their own.
struct Operands {
  Operands(Int8Side int8, Sizes sizes, std::size_t product_rows, std::uint64_t seed, int rank)
      : sizes(sizes) {
    std::mt19937_64 choices(seed), data(mix(seed, rank));
    const auto any_float = [&] { return float_types[choices() % 3]; };
    const auto codes = [&](std::size_t count, double scale = 1) {
      std::vector<double> all(count);
      for (double& value : all) value = (static_cast<double>(data() % 256) - 128) * scale;
      return all;
    };
    const auto none_or = [&](std::size_t count) { return choices() % 3 == 0 ? 0 : count; };
    const auto one_or = [&](std::size_t count) { return choices() % 3 == 0 ? 1 : count; };
    out_type = any_float();
    is_transposed = choices() % 2 == 0;
    const std::size_t columns = sizes.columns;
    left = int8 == Int8Side::both ? Operand(DataType::int8, codes(sizes.rows * sizes.inner))
                                  : Operand(out_type, values(data(), sizes.rows * sizes.inner));
    right = int8 == Int8Side::neither ? Operand(out_type, values(data(), sizes.inner * columns))
                                      : Operand(DataType::int8, codes(sizes.inner * columns));
    addend = {out_type, values(data(), none_or(product_rows * columns))};
    if (int8 != Int8Side::both) bias = {out_type, values(data(), none_or(columns))};
    if (int8 == Int8Side::right) {
      antiquant_scale = {any_float(), codes(one_or(columns), 0x1p-12)};
      antiquant_offset = {any_float(), codes(none_or(one_or(columns)), 0.25)};
    } else if (int8 == Int8Side::both) {
      bias = {choices() % 2 == 0 ? DataType::int32 : any_float(), codes(none_or(columns), 64)};
      row_scale = {DataType::float32, codes(none_or(one_or(sizes.rows)), 0x1p-7)};
      const std::size_t count = one_or(columns);
      // Unscaled, the sums would overflow float16.
      column_scale = {choices() % 3 == 0 ? DataType::int64 : any_float(),
                      codes(out_type == DataType::float16 ? count : none_or(count), 0x1p-14)};
    }
  }

  Matmul matmul() const {
    return {left.input(),
            right.input(),
            sizes.rows,
            sizes.inner,
            sizes.columns,
            is_transposed,
            bias.input(),
            row_scale.input(),
            column_scale.input(),
            antiquant_scale.input(),
            antiquant_offset.input(),
            addend.input()};
  }

  // One element without the addend, with the left matrix and row scales of `source`.
  double element(const Operands& source, std::size_t row, std::size_t column) const {
    const double offset = antiquant_offset.at(column, 0), scale = antiquant_scale.at(column, 1);
    double sum = bias.at(column, 0);
    for (std::size_t k = 0; k < sizes.inner; ++k) {
      const std::size_t index =
          is_transposed ? column * sizes.inner + k : k * sizes.columns + column;
      sum += source.left.exact[row * sizes.inner + k] * (right.exact[index] + offset) * scale;
    }
    return sum * source.row_scale.at(row, 1) * column_scale.at(column, 1);
  }

  Sizes sizes;
  DataType out_type;
  bool is_transposed;
  Operand left, right, bias, row_scale, column_scale, antiquant_scale, antiquant_offset, addend;
};

// With or without a gather output, which may hold the left matrix already.
void gather_and_multiply(const Communicator& group, std::span<const Operands> ranks,
                         std::uint64_t seed, Output out) {
  const Operand& left = ranks[group.rank()].left;
  Matmul matmul = ranks[group.rank()].matmul();
  if (seed % 3 == 0) return group.all_gather_matmul(matmul, out);
  std::vector<std::byte> expected;
  for (const Operands& each : ranks) {
    expected.insert(expected.end(), each.left.bytes.begin(), each.left.bytes.end());
  }
  std::vector<std::byte> gathered(expected.size());
  if (seed % 3 == 1) {
    std::byte* const own = gathered.data() + group.rank() * left.bytes.size();
    std::ranges::copy(left.bytes, own);
    matmul.left.data = own;
  }
  group.all_gather_matmul(matmul, out,
                          {gathered.data(), left.exact.size() * ranks.size(), left.type});
  EXPECT_TRUE(gathered == expected);
}

}  // namespace

void check_scaled_matmul(const Communicator& group, Collective collective, Int8Side int8,
                         Sizes sizes, std::uint64_t seed) {
  SCOPED_TRACE(testing::Message() << to_string(collective) << " on rank " << group.rank() << " of "
                                  << group.size() << ", form " << static_cast<int>(int8) << ", "
                                  << sizes.rows << "x" << sizes.inner << "x" << sizes.columns
                                  << ", seed " << seed);
  const bool gathers = collective == Collective::all_gather;
  const bool scatters = collective == Collective::reduce_scatter;
  const std::size_t out_rows = sizes.rows * (gathers ? group.size() : 1);
  if (scatters) sizes.rows *= group.size();
  std::vector<Operands> ranks;
  ranks.reserve(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    ranks.emplace_back(int8, sizes, gathers ? out_rows : sizes.rows, seed, rank);
  }
  const Operands& own = ranks[group.rank()];
  std::vector<double> sums(out_rows * sizes.columns);
  const Array out(own.out_type, sums.size());
  if (gathers) {
    gather_and_multiply(group, ranks, seed, out.all());
  } else {
    scatters ? group.matmul_reduce_scatter(own.matmul(), out.all())
             : group.matmul_all_reduce(own.matmul(), out.all());
  }

  // The float32 sums are exact. A few float32 operations follow, and each rank's result is rounded.
  std::vector<double> slack(sums.size());
  const double rounding = gathers ? 0 : rounding_of(own.out_type) * group.size();
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const std::size_t row = i / sizes.columns + (scatters ? group.rank() * out_rows : 0);
    const std::size_t column = i % sizes.columns;
    for (const Operands& each : gathers ? std::span(&own, 1) : std::span<const Operands>(ranks)) {
      const double product =
          each.element(gathers ? ranks[row / sizes.rows] : each, row % sizes.rows, column);
      const double added = each.addend.at(row * sizes.columns + column, 0);
      sums[i] += product + added;
      slack[i] += (std::abs(product) + 4) * 0x1p-21 + std::abs(product + added) * rounding;
    }
  }
  EXPECT_TRUE(out.holds(sums, slack));
}

void check_int8_extremes(const Communicator& alone, std::size_t rows, std::size_t inner) {
  constexpr std::array<std::int8_t, 3> weights{-128, 127, -127};
  for (const std::int8_t value : weights) {
    for (const bool is_transposed : {false, true}) {
      std::vector<std::int8_t> left(rows * inner, value), right(inner * weights.size());
      std::vector<std::int32_t> bias;
      for (std::size_t column = 0; column < weights.size(); ++column) {
        for (std::size_t k = 0; k < inner; ++k) {
          right[is_transposed ? column * inner + k : k * weights.size() + column] = weights[column];
        }
        bias.push_back(-value * weights[column] * static_cast<int>(inner - 1));
      }
      std::vector<float> expected;
      for (std::size_t row = 0; row < rows; ++row) {
        const auto odd_one = static_cast<std::int8_t>(row % 100 + 1);
        left[row * inner + row % inner] = odd_one;
        for (const auto weight : weights) expected.push_back(static_cast<float>(odd_one * weight));
      }
      std::vector<float> out(expected.size());
      alone.matmul_all_reduce({left, right, rows, inner, weights.size(), is_transposed, bias}, out);
      EXPECT_EQ(out, expected) << int{value} << " in " << rows << " rows of " << inner;
    }
  }
  // Sums that grow large and then cancel, but for the last term.
  const std::size_t odd = (inner - 1) | 1;
  const std::vector<std::int8_t> left(rows * odd, 127);
  std::vector<std::int8_t> right(odd * 2, 127);
  std::fill(right.begin() + static_cast<std::ptrdiff_t>(odd - 1), right.end(), -127);
  std::vector<float> out(rows * 2);
  alone.matmul_all_reduce({left, right, rows, odd, 2}, out);
  EXPECT_EQ(out, std::vector<float>(out.size(), -127 * 127)) << rows << " rows of " << odd;
}

}  // namespace shoal::test
