#include "fused/cases.hpp"

#include <cmath>
#include <cstring>

#include "kernels/reference.hpp"
#include "support/reference.hpp"

namespace shoal::test {
namespace {

constexpr std::size_t margin = 68;  // So that no buffer starts on a cache line.
constexpr std::byte marker{0xa5};

std::uint64_t seed_of(int rank, int role) { return mix(rank, role); }

std::vector<double> gathered_values(int ranks, std::size_t count) {
  std::vector<double> whole;
  for (int rank = 0; rank < ranks; ++rank) {
    const std::vector<double> part = values(seed_of(rank, 0), count);
    whole.insert(whole.end(), part.begin(), part.end());
  }
  return whole;
}

testing::Message describe(const Communicator& group, Variant variant, Sizes sizes) {
  return testing::Message() << "rank " << group.rank() << " of " << group.size() << " in "
                            << group.name() << ", " << to_string(variant.type) << " " << sizes.rows
                            << "x" << sizes.inner << "x" << sizes.columns << ", second output "
                            << variant.second_output << ", in place " << variant.in_place;
}

// Adds one rank's product to `sums`, and what rounding it may cost to `slack`.
void add_product(std::span<const double> left, int rank, Sizes sizes, Variant variant, int ranks,
                 std::span<double> sums, std::span<double> slack) {
  const std::vector<double> right = values(seed_of(rank, 1), sizes.inner * sizes.columns);
  const std::vector<double> bias = values(seed_of(rank, 2), sizes.columns);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const std::size_t row = i / sizes.columns;
    const std::size_t column = i % sizes.columns;
    double sum = variant.in_place ? bias[column] : 0;
    for (std::size_t k = 0; k < sizes.inner; ++k) {
      sum += left[row * sizes.inner + k] *
             right[variant.in_place ? column * sizes.inner + k : k * sizes.columns + column];
    }
    sums[i] += sum;
    // It is rounded, and so may be each partial sum that it is in. Its float32 sum is exact.
    if (ranks > 1) slack[i] += std::abs(sum) * rounding_of(variant.type) * ranks;
  }
}

}  // namespace

double rounding_of(DataType type) {
  return type == DataType::bfloat16 ? 0x1p-8 : type == DataType::float16 ? 0x1p-11 : 0x1p-24;
}

std::vector<double> values(std::uint64_t seed, std::size_t count) {
  std::vector<double> all(count);
  for (double& value : all) {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    value = (static_cast<double>((seed >> 40) % 27) - 13) / 8;
  }
  return all;
}

Array::Array(DataType type, std::size_t count, bool shared) : type_(type), count_(count) {
  const std::size_t bytes = count * size_of(type);
  void* memory = shared ? allocate(bytes + 2 * margin) : std::malloc(bytes + 2 * margin);
  memory_.reset(static_cast<std::byte*>(memory), shared ? deallocate : std::free);
  std::fill_n(memory_.get(), bytes + 2 * margin, marker);
  std::memset(memory_.get() + margin, 0xff, bytes);
}

Array::Array(DataType type, std::span<const double> values, bool shared)
    : Array(type, values.size(), shared) {
  for (std::size_t i = 0; i < count_; ++i) {
    const auto value = static_cast<float>(values[i]);
    const std::uint32_t bits = type == DataType::float32 ? std::bit_cast<std::uint32_t>(value)
                                                         : HalfTable::of(type).nearest(value);
    std::memcpy(part(i, 1).data, &bits, size_of(type));
  }
}

Output Array::part(std::size_t first, std::size_t count) const {
  return {memory_.get() + margin + first * size_of(type_), count, type_};
}

std::vector<std::byte> Array::bytes() const {
  return {memory_.get() + margin, static_cast<std::byte*>(part(count_, 0).data)};
}

testing::AssertionResult Array::holds(std::span<const double> expected,
                                      std::span<const double> slack) const {
  const auto* end = static_cast<std::byte*>(part(count_, 0).data);
  if (std::count(memory_.get(), memory_.get() + margin, marker) != margin ||
      std::count(end, end + margin, marker) != margin) {
    return testing::AssertionFailure() << "a byte outside the buffer was written";
  }
  for (std::size_t i = 0; i < count_; ++i) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, part(i, 1).data, size_of(type_));
    const double value =
        type_ == DataType::float32 ? std::bit_cast<float>(bits) : HalfTable::of(type_).value(bits);
    const double allowed =
        std::abs(expected[i]) * rounding_of(type_) + (slack.empty() ? 0 : slack[i]);
    if (!(std::abs(value - expected[i]) <= allowed)) {
      return testing::AssertionFailure()
             << "element " << i << " is " << value << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

std::vector<std::byte> check_all_gather_add(const Communicator& group, std::size_t count,
                                            Variant variant) {
  SCOPED_TRACE(describe(group, variant, {1, 1, count}));
  const std::vector<double> whole = gathered_values(group.size(), count);
  const std::span own = std::span(whole).subspan(group.rank() * count, count);
  std::vector<double> sums = values(seed_of(group.rank(), 1), whole.size());
  const Array part(variant.type, own, variant.shared);
  const Array addend(variant.type, sums, variant.shared);
  const Array sum = variant.in_place ? addend : Array(variant.type, whole.size(), variant.shared);
  const Array gathered(variant.type, whole.size(), variant.shared);
  Output in = part.all();
  if (variant.in_place && variant.second_output) {
    in = gathered.part(group.rank() * count, count);
    std::memcpy(in.data, part.all().data, count * size_of(variant.type));
  }
  group.all_gather_add(in, addend.all(), sum.all(),
                       variant.second_output ? gathered.all() : Output());

  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += whole[i];
  EXPECT_TRUE(sum.holds(sums));
  EXPECT_TRUE(part.holds(own));
  EXPECT_TRUE(!variant.second_output || gathered.holds(whole));
  return sum.bytes();
}

std::vector<std::byte> check_add_rms_norm(const Communicator& group, std::size_t rows,
                                          std::size_t columns, Variant variant) {
  SCOPED_TRACE(describe(group, variant, {rows, 1, columns}));
  constexpr float epsilon = 0.25;
  const std::size_t count = rows * columns;
  const std::vector<double> weights = values(1, columns);
  std::vector<double> sums = values(2, count);
  const Array in(variant.type, values(seed_of(group.rank(), 0), count), variant.shared);
  const Array residual(variant.type, sums, variant.shared);
  const Array weight(variant.type, weights);
  const Array out = variant.in_place ? in : Array(variant.type, count, variant.shared);
  const Array sum = variant.in_place ? residual : Array(variant.type, count, variant.shared);
  group.all_reduce_add_rms_norm(in.all(), residual.all(), weight.all(), epsilon, out.all(),
                                variant.second_output ? sum.all() : Output());

  const std::vector<double> parts = gathered_values(group.size(), count);
  for (std::size_t i = 0; i < parts.size(); ++i) sums[i % count] += parts[i];
  std::vector<double> normed(count);
  std::vector<double> slack(count);
  for (std::size_t first = 0; first < count; first += columns) {
    double squares = 0;
    for (std::size_t i = 0; i < columns; ++i) squares += sums[first + i] * sums[first + i];
    const double norm = std::sqrt(squares / static_cast<double>(columns) + epsilon);
    for (std::size_t i = 0; i < columns; ++i) {
      normed[first + i] = sums[first + i] / norm * weights[i];
      slack[first + i] = std::abs(normed[first + i]) * 0x1p-21;
    }
  }
  EXPECT_TRUE(out.holds(normed, slack));
  EXPECT_TRUE(!variant.second_output || sum.holds(sums));
  return out.bytes();
}

std::vector<std::byte> check_matmul(const Communicator& group, Collective collective, Sizes sizes,
                                    Variant variant) {
  SCOPED_TRACE(describe(group, variant, sizes) << " " << to_string(collective));
  const int rank = group.rank();
  const bool gathers = collective == Collective::all_gather;
  const bool scatters = collective == Collective::reduce_scatter;
  const std::size_t rows = sizes.rows * (scatters ? group.size() : 1);
  const std::size_t count = rows * sizes.inner;
  const std::vector<double> lefts = gathered_values(group.size(), count);
  const Array left(variant.type, std::span(lefts).subspan(rank * count, count), variant.shared);
  const Array right(variant.type, values(seed_of(rank, 1), sizes.inner * sizes.columns));
  const Array bias(variant.type, values(seed_of(rank, 2), variant.in_place ? sizes.columns : 0));
  Matmul matmul{left.all(),    right.all(),      rows,      sizes.inner,
                sizes.columns, variant.in_place, bias.all()};
  std::vector<double> sums(sizes.rows * sizes.columns * (gathers ? group.size() : 1));
  std::vector<double> slack(sums.size());
  const Array out(variant.type, sums.size(), variant.shared);

  if (gathers) {
    const Array gathered(variant.type, lefts.size(), variant.shared);
    if (variant.in_place && variant.second_output) {
      const Output own = gathered.part(rank * count, count);
      std::memcpy(own.data, left.all().data, count * size_of(variant.type));
      matmul.left = own;
    }
    group.all_gather_matmul(matmul, out.all(), variant.second_output ? gathered.all() : Output());
    EXPECT_TRUE(!variant.second_output || gathered.holds(lefts));
    add_product(lefts, rank, sizes, variant, 1, sums, slack);
  } else {
    scatters ? group.matmul_reduce_scatter(matmul, out.all())
             : group.matmul_all_reduce(matmul, out.all());
    const std::size_t first = scatters ? rank * sizes.rows * sizes.inner : 0;
    for (int peer = 0; peer < group.size(); ++peer) {
      add_product(std::span(lefts).subspan(peer * count + first), peer, sizes, variant,
                  group.size(), sums, slack);
    }
  }
  EXPECT_TRUE(out.holds(sums, slack));
  return out.bytes();
}

}  // namespace shoal::test
