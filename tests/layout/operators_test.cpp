// topk, split and layer_norm on real ranks, against the same on the whole tensor.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/targets.hpp"
#include "layout/samples.hpp"
#include "support/float_modes.hpp"

#include <hwy/targets.h>

namespace shoal::test {
namespace {

constexpr double infinite = INFINITY;
const std::vector<DataType> float_types = {DataType::float16, DataType::bfloat16, DataType::float32,
                                           DataType::float64};

struct Sample {
  // A random tensor shape, type and policy. The operator works along `dim`.
  Sample(LayoutRandom& random, MeshCommunicator& ranks) : shape(random.shape(1 + random.below(3))) {
    dim = random.below(static_cast<std::int64_t>(shape.size()));
    if (random.below(3) == 0) shape[dim] = random.among<int>({37, 64, 211});
    type = random.among(float_types);
    policy = random.among<Policy>({Policy::merge, Policy::automatic});
    ranks.set_policy(policy);
    length = shape[dim];
    inner = count_in({shape.begin() + dim + 1, shape.end()});
    outer = count_in({shape.begin(), shape.begin() + dim});
  }

  std::int64_t at(std::int64_t row, std::int64_t index, std::int64_t row_length) const {
    return (row / inner * row_length + index) * inner + row % inner;
  }

  // Rounds `whole` to the type, and distributes it in a random layout.
  DistTensor spread(LayoutRandom& random, MeshCommunicator& ranks, std::vector<double>& whole,
                    const Extents& own) const {
    const Encoded encoded(whole, type);
    whole = decoded(encoded.input());
    const std::vector<Reduce> ops(policy == Policy::automatic ? 1 : 0, Reduce::sum);
    return ranks.distribute(encoded.input(), own, random.layout(ranks.mesh(), own, ops));
  }

  Extents shape;
  int dim;
  DataType type;
  Policy policy;
  std::int64_t outer;
  std::int64_t length;
  std::int64_t inner;
};

bool near(const std::vector<double>& got, const std::vector<double>& wanted, double tolerance) {
  return std::equal(got.begin(), got.end(), wanted.begin(), wanted.end(), [&](double a, double b) {
    return a == b || (std::isnan(a) && std::isnan(b)) ||
           std::abs(a - b) <= tolerance * (1 + std::abs(b));
  });
}

bool holds(const DistTensor& x, const std::vector<double>& whole, int rank, double tolerance = 0) {
  return near(decoded(x.local()), part_of(whole, x.spec(), rank), tolerance);
}

std::vector<double> with_ties(LayoutRandom& random, std::int64_t count) {
  const int kind = random.below(4);
  std::vector<double> values(count, -infinite);
  for (double& value : values) {
    if (kind == 0) value = random.among<double>({NAN, -NAN, infinite, -infinite, 0.0, -0.0, 1, -1});
    if (kind == 1) value = random.below(5) - 2;
    if (kind == 2) value = (random.below(20001) - 10000) / 64.0;
  }
  return values;
}

// Returns whether this rank's results are right. A wrong count of bytes fails the test at once.
bool topk_is_right(LayoutRandom& random, MeshCommunicator& ranks) {
  const Sample sample(random, ranks);
  const std::int64_t k =
      random.below(1 + (random.below(2) == 0 ? sample.length : std::min(sample.length, 4L)));
  const bool largest = random.below(2) == 0;
  std::vector<double> whole = with_ties(random, count_in(sample.shape));
  const DistTensor x = sample.spread(random, ranks, whole, sample.shape);
  std::vector<double> values(sample.outer * k * sample.inner);
  std::vector<double> indices(values.size());
  for (std::int64_t row = 0; row < sample.outer * sample.inner; ++row) {
    const auto value = [&](int index) { return whole[sample.at(row, index, sample.length)]; };
    const auto above = [](double a, double b) { return std::isnan(a) ? !std::isnan(b) : a > b; };
    std::vector<int> order(sample.length);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
      return largest ? above(value(a), value(b)) : above(value(b), value(a));
    });
    for (int place = 0; place < k; ++place) {
      values[sample.at(row, place, k)] = value(order[place]);
      indices[sample.at(row, place, k)] = order[place];
    }
  }
  const std::int64_t before = ranks.bytes_received();
  const TopkResult got = ranks.topk(x, k, {.dim = sample.dim, .largest = largest});
  const auto plan = infer("topk", {&x.spec(), 1}, {{"k", k}, {"dim", sample.dim}}, sample.policy);
  EXPECT_EQ(ranks.bytes_received() - before, plan->bytes_received_by(ranks.rank()))
      << to_string(*plan);
  return holds(got.values, values, ranks.rank()) && holds(got.indices, indices, ranks.rank());
}

TEST(ShardedOperators, TopkEqualsAStableSortOfTheWholeRow) {
  on_meshes([](MeshCommunicator& ranks) {
    LayoutRandom random(11);
    for (int round = 0; round < 150; ++round) {
      EXPECT_TRUE(topk_is_right(random, ranks)) << to_string(ranks.mesh()) << ", round " << round;
    }
  });
}

std::vector<double> normalised(const std::vector<double>& x, const std::vector<double>& weight,
                               const std::vector<double>& bias, double eps) {
  const std::size_t length = weight.size();
  std::vector<double> out(x.size());
  for (std::size_t start = 0; start < x.size(); start += length) {
    long double mean = 0;
    long double variance = 0;
    for (std::size_t i = 0; i < length; ++i) mean += x[start + i];
    mean /= length;
    for (std::size_t i = 0; i < length; ++i)
      variance += (x[start + i] - mean) * (x[start + i] - mean);
    for (std::size_t i = 0; i < length; ++i) {
      out[start + i] =
          (x[start + i] - mean) / std::sqrt(variance / length + eps) * weight[i] + bias[i];
    }
  }
  return out;
}

std::vector<double> scattered(LayoutRandom& random, std::int64_t count, double mean) {
  std::vector<double> values(count);
  for (double& value : values) value = mean + (random.below(2001) - 1000) / 500.0;
  return values;
}

// Whether this rank's results are right, even where the mean dwarfs the deviations.
bool layer_norm_is_right(LayoutRandom& random, MeshCommunicator& ranks) {
  const Sample sample(random, ranks);
  const Extents row(sample.shape.begin() + sample.dim, sample.shape.end());
  const double mean = random.among<double>({0, size_of(sample.type) == 2 ? 100 : 1e6});
  std::vector<double> whole = scattered(random, count_in(sample.shape), mean);
  if (!whole.empty() && random.below(8) == 0) whole.back() = random.among<double>({NAN, infinite});
  const DistTensor x = sample.spread(random, ranks, whole, sample.shape);
  std::vector<TensorSpec> specs = {x.spec()};
  LayerNormOptions options{.eps = random.among<double>({1e-5, 0.5})};
  const auto parameter = [&](std::optional<DistTensor>& option, double absent) {
    std::vector<double> values(count_in(row), absent);
    if (random.below(3) == 0) return values;
    values = scattered(random, count_in(row), 0);
    option = sample.spread(random, ranks, values, row);
    if (sample.policy == Policy::merge) option = ranks.full(*option);
    specs.push_back(option->spec());
    return values;
  };
  const std::vector<double> weight = parameter(options.weight, 1);
  const std::vector<double> bias = parameter(options.bias, 0);
  const std::int64_t before = ranks.bytes_received();
  const DistTensor got = ranks.layer_norm(x, row, options);
  const auto plan = infer("layer_norm", specs, {{"normalized_shape", row}}, sample.policy);
  EXPECT_EQ(ranks.bytes_received() - before, plan->bytes_received_by(ranks.rank()))
      << to_string(*plan);
  const double tolerances[] = {5e-4, 4e-3, 1e-6, 1e-8};
  return holds(got, normalised(whole, weight, bias, options.eps), ranks.rank(),
               tolerances[static_cast<int>(sample.type) - static_cast<int>(DataType::float16)]);
}

TEST(ShardedOperators, LayerNormEqualsThatOfTheWholeRow) {
  on_meshes([](MeshCommunicator& ranks) {
    LayoutRandom random(12);
    for (int round = 0; round < 150; ++round) {
      EXPECT_TRUE(layer_norm_is_right(random, ranks))
          << to_string(ranks.mesh()) << ", round " << round;
    }
  });
}

// Each of two shards offers only half of the k candidates.
std::string topk_with_too_few_candidates(std::span<const Extents> shapes,
                                         const OperatorArguments& arguments) {
  const auto k = std::get<std::int64_t>(arguments[0].second);
  std::string after;
  for (auto dim = std::get<std::int64_t>(arguments[1].second) + 1; dim < std::ssize(shapes[0]);
       ++dim) {
    after += " d" + std::to_string(dim);
  }
  return "... v" + after + " -> ... k" + after + ", ... k" + after +
         "; v: merge(best half); indices: 1; half = " + std::to_string((k + 1) / 2);
}

TEST(ShardedOperators, TheCheckNoticesABrokenRule) {
  isolated([] {
    register_rule("topk", topk_with_too_few_candidates);
    on_threads(2, [](const Communicator& world) {
      MeshCommunicator ranks(world, Mesh::parse("x=2"));
      int wrong = 0;
      for (int seed = 0; seed < 150; ++seed) {
        LayoutRandom random(seed);
        // Where there are not even k candidates in all, the kernel throws.
        throws([&] { wrong += topk_is_right(random, ranks) ? 0 : 1; }, {});
      }
      EXPECT_GT(wrong, 0);
    });
  });
}

TEST(ShardedOperators, EveryInstructionSetGivesTheSameBits) {
  on_threads(1, [](const Communicator& world) {
    MeshCommunicator ranks(world, Mesh::parse("x=1"));
    const auto results = [&] {
      LayoutRandom random(14);
      std::vector<std::vector<double>> all;
      for (const DataType type : float_types) {
        const Encoded whole(scattered(random, 3 * 1003, 0.5), type);
        const DistTensor x = ranks.borrow(whole.input(), {3, 1003}, ranks.mesh().layout("-, -"));
        const DistTensor row =
            ranks.borrow({whole.bytes.data(), 1003, type}, {1003}, ranks.mesh().layout("-"));
        all.push_back(decoded(ranks.layer_norm(x, {1003}, {row, row}).local()));
        all.push_back(decoded(ranks.topk(x, 9).indices.local()));
        all.push_back(decoded(ranks.topk(x, 9, {.largest = false}).indices.local()));
      }
      return all;
    };
    const auto best = results();
    for (std::int64_t left = hwy::SupportedTargets() & HWY_TARGETS; left != 0; left &= left - 1) {
      hwy::SetSupportedTargetsForTest(left & -left);
      EXPECT_TRUE(results() == best) << hwy::TargetName(left & -left);
    }
    hwy::SetSupportedTargetsForTest(0);
  });
}

TEST(ShardedOperators, SixteenBitResultsAreRoundedToNearestEven) {
  on_threads(1, [](const Communicator& world) {
    MeshCommunicator ranks(world, Mesh::parse("x=1"));
    const Layout layout = ranks.mesh().layout("-");
    // A constant row normalises to zeros, and so the result is the bias.
    for (const DataType type : {DataType::float16, DataType::bfloat16}) {
      std::vector<std::uint16_t> every(1 << 16);
      std::iota(every.begin(), every.end(), 0);
      const Input patterns(every.data(), every.size(), type);
      const std::vector<double> exact = decoded(patterns);
      std::vector<double> between(exact.size(), 65520);
      for (std::size_t i = 1; i < exact.size(); ++i) between[i] = (exact[i - 1] + exact[i]) / 2;
      const Encoded zeros(std::vector<double>(exact.size()), type);
      const Extents shape = {1 << 16};
      const auto result = [&](Input bias) {
        const LayerNormOptions options{.bias = ranks.borrow(bias, shape, layout)};
        return decoded(
            ranks.layer_norm(ranks.borrow(zeros.input(), shape, layout), shape, options).local());
      };
      EXPECT_TRUE(near(result(patterns), exact, 0));
      EXPECT_TRUE(near(result(between), decoded(Encoded(between, type).input()), 0));
    }
  });
}

TEST(ShardedOperators, SplitMovesNothingAlongAnyDimension) {
  on_meshes([](MeshCommunicator& ranks) {
    LayoutRandom random(13);
    for (int round = 0; round < 60; ++round) {
      const Sample sample(random, ranks);
      std::vector<double> whole = scattered(random, count_in(sample.shape), 0);
      const DistTensor x = sample.spread(random, ranks, whole, sample.shape);
      SCOPED_TRACE(to_string(x.spec()));
      const std::int64_t size = sample.length / 4 + 1 + random.below(sample.length + 1);
      Extents sections = {random.below(sample.length + 1), 0};
      sections.push_back(sample.length - sections[0]);
      const bool by_size = random.below(2) == 0;
      const std::int64_t before = ranks.bytes_received();
      const auto parts = ranks.split(x, by_size ? OperatorArgument(size) : sections, sample.dim);
      EXPECT_EQ(ranks.bytes_received(), before);
      std::int64_t start = 0;
      for (std::size_t index = 0; index < parts.size(); ++index) {
        const std::int64_t length =
            by_size ? std::min(size, sample.length - start) : sections[index];
        std::vector<double> wanted(sample.outer * length * sample.inner);
        for (std::int64_t row = 0; row < sample.outer * sample.inner; ++row) {
          for (std::int64_t i = 0; i < length; ++i) {
            wanted[sample.at(row, i, length)] = whole[sample.at(row, start + i, sample.length)];
          }
        }
        EXPECT_TRUE(holds(ranks.full(parts[index]), wanted, ranks.rank())) << index;
        start += length;
      }
      EXPECT_EQ(start, sample.length);
    }
  });
}

TEST(ShardedOperators, TheFloatModeChangesNoBitOfALayerNorm) {
  on_threads(2, [](const Communicator& world) {
    MeshCommunicator ranks(world, Mesh::parse("x=2"));
    // Rows that round, that are subnormal, and that give NaN.
    std::vector<float> whole(300);
    for (std::size_t i = 0; i < whole.size(); ++i) {
      whole[i] = static_cast<float>(mix(i) % 1000) * (i < 100 ? 0.1F : 0x1p-145F);
    }
    whole.back() = std::numeric_limits<float>::infinity();
    const DistTensor x = ranks.distribute(whole, {3, 100}, ranks.mesh().layout("-, x"));
    const auto bytes_in = [&](Mode mode) {
      const InMode in_mode(mode);
      const DistTensor y = ranks.layer_norm(x, {100});
      EXPECT_TRUE(in_mode.is_intact());
      return std::string(static_cast<const char*>(y.local().data), y.local().count * sizeof(float));
    };
    const std::string expected = bytes_in(Mode::standard);
    for (const Mode mode : every_mode) EXPECT_TRUE(bytes_in(mode) == expected) << int(mode);
  });
}

TEST(ShardedOperators, ARefusalLeavesTheRanksUsable) {
  on_processes(2, [](const Communicator& world) {
    MeshCommunicator ranks(world, Mesh::parse("x=2"), Policy::strict);
    const Layout layout = ranks.mesh().layout("x");
    const DistTensor x = ranks.distribute(std::vector<float>{1, 5, 4, 2}, {4}, layout);
    const DistTensor integers = ranks.distribute(std::vector{1, 2}, {2}, layout);
    EXPECT_TRUE(throws([&] { ranks.topk(x, 1); }, ErrorCode::invalid_argument, {"sharded"}));
    ranks.set_policy(Policy::merge);
    EXPECT_TRUE(throws([&] { ranks.topk(x, 5); }, {}, {"k = 5 is out of range"}));
    EXPECT_TRUE(throws([&] { ranks.layer_norm(integers, {2}); }, {}, {"not int32"}));
    EXPECT_EQ(decoded(ranks.topk(x, 3).indices.local()), (std::vector<double>{1, 2, 3}));
  });
}

}  // namespace
}  // namespace shoal::test
