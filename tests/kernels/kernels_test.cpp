#include <gtest/gtest.h>

#include <cstring>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "base/partials.hpp"
#include "kernels/instruction_sets.hpp"
#include "kernels/reference.hpp"
#include "support/float_modes.hpp"

namespace shoal::test {
namespace {

using detail::Stores;

// Elements in memory, `offset` bytes after the start of a cache line, with markers on both sides.
class Buffer {
 public:
  Buffer(const Elements& elements, std::size_t width, std::size_t offset)
      : width_(width), bytes_(elements.size() * width), memory_(bytes_ + 256, marker) {
    start_ = 128 - reinterpret_cast<std::uintptr_t>(memory_.data()) % 64 + offset;
    for (std::size_t i = 0; i < elements.size(); ++i) {
      std::memcpy(data() + i * width, &elements[i], width);
    }
  }

  std::byte* data() { return memory_.data() + start_; }

  std::uint64_t element(std::size_t i) const {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &memory_[start_ + i * width_], width_);
    return bits;
  }

  bool markers_intact() const {
    const auto intact = [](std::byte byte) { return byte == marker; };
    return std::all_of(memory_.begin(), memory_.begin() + start_, intact) &&
           std::all_of(memory_.begin() + start_ + bytes_, memory_.end(), intact);
  }

 private:
  static constexpr std::byte marker{0xa5};
  std::size_t width_;
  std::size_t bytes_;
  std::size_t start_;
  std::vector<std::byte> memory_;
};

int fraction_bits(DataType type) {
  switch (type) {
    case DataType::float16: return 10;
    case DataType::bfloat16: return 7;
    case DataType::float32: return 23;
    default: return 52;
  }
}

// Zeros, ones and the ends of the range, with either sign; for floats also infinities, quiet and
// signalling NaNs and subnormals.
Elements edge_values(DataType type) {
  const std::uint64_t sign = std::uint64_t{1} << (8 * size_of(type) - 1);
  Elements values = {0, 1, 2, sign - 2, sign - 1};
  if (is_float(type)) {
    const std::uint64_t normal = std::uint64_t{1} << fraction_bits(type);
    const std::uint64_t infinity = sign - normal;
    values.insert(values.end(), {normal - 1, normal, sign / 2 - normal, infinity - 1, infinity,
                                 infinity + 1, infinity + normal / 2});
  } else if (size_of(type) == 8) {
    values.push_back((std::uint64_t{1} << 53) + 1);
  }
  for (const std::uint64_t value : Elements(values)) values.push_back(value | sign);
  return values;
}

// Floats stay near 1, where no term swamps the others and so order and rounding show.
Elements random_values(DataType type, std::size_t count, std::mt19937_64& random) {
  const std::uint64_t sign = std::uint64_t{1} << (8 * size_of(type) - 1);
  const Elements edges = edge_values(type);
  Elements values(count);
  for (std::uint64_t& value : values) {
    value = random() & (sign - 1 + sign);
    if (is_float(type)) {
      const std::uint64_t octave = std::uint64_t{1} << fraction_bits(type);
      value = (value & sign) | (sign / 2 - 3 * octave + value % (4 * octave));
    } else if (type == DataType::boolean && random() % 2 == 0) {
      value = 0;
    }
    if (random() % 64 == 0) value = edges[random() % edges.size()];
  }
  return values;
}

Elements every_half() {
  Elements values(65536);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

struct Placement {
  std::size_t offset = 0;
  Stores stores = Stores::cached;
  int overwritten_source = -1;
  bool echoes = false;  // Whether the copy for the next send takes the result too.
  Mode mode = Mode::standard;
};

class Kernels : public InstructionSetTest {
 protected:
  testing::AssertionResult matches_reference(Operation operation,
                                             const std::vector<Elements>& inputs, int divisor = 1,
                                             Placement placement = {}) const {
    const DataType type = operation.type;
    const Reduce op = operation.op;
    const std::size_t count = inputs[0].size();
    std::vector<Buffer> buffers;
    std::vector<const std::byte*> sources;
    buffers.reserve(inputs.size() + 1);
    for (const Elements& input : inputs) {
      const int index = static_cast<int>(sources.size());
      const std::size_t offset = placement.offset + 13 * (index - placement.overwritten_source);
      sources.push_back(buffers.emplace_back(input, size_of(type), offset % 64).data());
    }
    Buffer& output =
        placement.overwritten_source >= 0
            ? buffers[placement.overwritten_source]
            : buffers.emplace_back(Elements(count, 77), size_of(type), placement.offset);
    Buffer echo(Elements(count, 77), size_of(type), 5);
    const detail::RecvSend recv_send{output.data(), placement.echoes ? echo.data() : nullptr};
    {
      const InMode in_mode(placement.mode);
      kernel(type, op)({sources.data(), static_cast<int>(sources.size()), output.data(),
                        count * size_of(type), divisor, placement.stores, recv_send});
      if (!in_mode.is_intact()) return testing::AssertionFailure() << "the mode has changed";
    }
    kernels().finish_streaming();

    const auto failure = [&] {
      return testing::AssertionFailure()
             << count << " x " << to_string(type) << " (" << to_string(op) << ", divisor "
             << divisor << ") at offset " << placement.offset << ": ";
    };
    Elements column(inputs.size());
    for (std::size_t i = 0; i < count; ++i) {
      for (std::size_t source = 0; source < inputs.size(); ++source) {
        column[source] = inputs[source][i];
      }
      const std::uint64_t expected = reference(type, op, column, divisor);
      if (output.element(i) != expected) {
        return failure() << "element " << i << " of " << testing::PrintToString(column) << " is "
                         << output.element(i) << ", not " << expected;
      }
      if (placement.echoes && echo.element(i) != expected)
        return failure() << "the copy for the next send differs";
    }
    const bool intact = output.markers_intact() && echo.markers_intact();
    return intact ? testing::AssertionSuccess() : failure() << "wrote outside";
  }

  std::vector<Elements> random_inputs(DataType type, int sources, std::size_t count) {
    std::vector<Elements> inputs(sources);
    for (Elements& input : inputs) input = random_values(type, count, random_);
    return inputs;
  }

  std::mt19937_64 random_{2718};
};

INSTANTIATE_TEST_SUITE_P(, Kernels, Kernels::all(), Kernels::name);

TEST_P(Kernels, ExistExactlyWhereTheTypeHasTheOperator) {
  for (int type = 0; type < data_type_count; ++type) {
    for (int op = 0; op < reduce_count; ++op) {
      EXPECT_EQ(kernels().reduce[type][op] != nullptr,
                can_reduce(static_cast<DataType>(type), static_cast<Reduce>(op)));
    }
  }
}

TEST_P(Kernels, MatchTheReferenceForAnySourceCountLengthAndPlacement) {
  for (const Operation operation : valid_operations()) {
    const std::size_t width = size_of(operation.type);
    for (const int sources : {1, 2, 3, 4, 5, 6, 7, 8, 9, 33}) {
      for (const std::size_t bytes : {0, 8, 63, 64, 255, 256, 511, 1024, 1663}) {
        Placement placement{random_() % 64, random_() % 2 == 0 ? Stores::cached : Stores::streamed};
        if (random_() % 4 != 0) placement.offset -= placement.offset % width;
        if (random_() % 2 == 0) placement.overwritten_source = random_() % sources;
        placement.echoes = random_() % 2 == 0;
        ASSERT_TRUE(matches_reference(operation,
                                      random_inputs(operation.type, sources, bytes / width),
                                      operation.op == Reduce::avg ? sources : 1, placement));
      }
    }
  }
}

TEST_P(Kernels, MatchTheReferenceInInterleavedRuns) {
  for (const Operation operation : valid_operations()) {
    const std::size_t count = ((12 << 10) + random_() % 1500) / size_of(operation.type);
    Placement placement{random_() % 8 * 8, Stores::cached};
    if (random_() % 2 == 0) placement.overwritten_source = random_() % 2;
    placement.echoes = random_() % 2 == 0;
    ASSERT_TRUE(matches_reference(operation, random_inputs(operation.type, 2, count),
                                  operation.op == Reduce::avg ? 2 : 1, placement));
  }
}

TEST_P(Kernels, StreamToEveryAlignment) {
  for (const DataType type : {DataType::uint8, DataType::bfloat16, DataType::float64}) {
    for (std::size_t offset = 0; offset < 64; ++offset) {
      const auto inputs = random_inputs(type, 2, 1200);
      for (const int overwritten : {-1, 0, 1}) {
        ASSERT_TRUE(matches_reference({type, Reduce::sum}, inputs, 1,
                                      {offset, Stores::streamed, overwritten}));
      }
    }
  }
}

TEST_P(Kernels, HandleEveryPairOfEdgeValues) {
  for (const Operation operation : valid_operations()) {
    const Elements edges = edge_values(operation.type);
    const int divisor = operation.op == Reduce::avg ? 2 : 1;
    std::vector<Elements> pairs(2);
    for (const std::uint64_t a : edges) {
      for (const std::uint64_t b : edges) {
        ASSERT_TRUE(matches_reference(operation, {{a}, {b}}, divisor));
        pairs[0].push_back(a);
        pairs[1].push_back(b);
      }
    }
    ASSERT_TRUE(matches_reference(operation, pairs, divisor));
  }
}

TEST_P(Kernels, AverageExactlyForAnyDivisor) {
  for (const Operation operation : valid_operations()) {
    if (operation.op != Reduce::avg) continue;
    const DataType type = operation.type;
    for (const int divisor : {1, 2, 3, 7, 49, 255, 256, 4096, 65535, 65536}) {
      ASSERT_TRUE(matches_reference(operation, {edge_values(type)}, divisor));
      ASSERT_TRUE(matches_reference(
          operation, {size_of(type) == 2 ? every_half() : random_values(type, 2000, random_)},
          divisor));
    }
  }
}

TEST_P(Kernels, AverageTheExtremesOfTheMostRanks) {
  for (const Operation operation : valid_operations()) {
    if (operation.op != Reduce::avg) continue;
    for (const int ranks : {65535, 65536}) {
      ASSERT_TRUE(
          matches_reference(operation, std::vector(ranks, edge_values(operation.type)), ranks));
    }
  }
}

TEST_P(Kernels, GiveTheSameBitsInAnyFloatMode) {
  for (const Operation operation : valid_operations()) {
    std::vector<Elements> inputs = random_inputs(operation.type, 3, 300);
    for (const std::uint64_t edge : edge_values(operation.type)) {
      for (Elements& input : inputs) input.push_back(edge);
    }
    for (const Mode mode : every_mode) {
      ASSERT_TRUE(matches_reference(operation, inputs, 3, {.mode = mode})) << int(mode);
    }
  }
}

// Each step takes one more source, in place, so the order is that of the reference.
TEST_P(Kernels, GiveTheBitsOfOneStepThroughPartialResults) {
  for (const auto [type, op] : valid_operations()) {
    const auto step = kernels().reduce_partials[static_cast<int>(type)][static_cast<int>(op)];
    const int width = detail::partial_width(type, op);
    ASSERT_EQ(step != nullptr, width != 0);
    for (int ranks = 2; step != nullptr && ranks < 2 + std::ssize(every_mode); ++ranks) {
      const std::size_t count = 1 + random_() % 1200;
      std::vector<Elements> inputs = random_inputs(type, ranks, count);
      Buffer total(Elements(count * width), size_of(type), random_() % 64);
      for (int rank = 0; rank < ranks; ++rank) {
        Buffer own(inputs[rank], size_of(type), random_() % 64);
        const std::byte* sources[] = {own.data(), total.data()};
        const std::uint8_t is_partial[] = {0, 1};
        const InMode in_mode(every_mode.at(ranks - 2));
        step({sources, is_partial, rank == 0 ? 1 : 2, total.data(), count * size_of(type), ranks,
              rank == ranks - 1});
        ASSERT_TRUE(in_mode.is_intact());
      }
      for (std::size_t i = 0; i < count; ++i) {
        Elements column;
        for (const Elements& input : inputs) column.push_back(input[i]);
        ASSERT_EQ(total.element(i), reference(type, op, column, ranks))
            << to_string(type) << " " << to_string(op) << " of " << testing::PrintToString(column);
      }
      ASSERT_TRUE(total.markers_intact());
    }
  }
}

// Worked by hand, so that the kernels and the reference cannot share a misreading.
TEST_P(Kernels, GiveTheDocumentedResults) {
  const auto result = [&](DataType type, Reduce op, const Elements& elements) {
    std::vector<const std::byte*> sources;
    for (const auto& element : elements) {
      sources.push_back(reinterpret_cast<const std::byte*>(&element));
    }
    const int count = static_cast<int>(elements.size());
    std::uint64_t bits = 0;
    kernel(type, op)({sources.data(), count, reinterpret_cast<std::byte*>(&bits), size_of(type),
                      count, Stores::cached});
    return bits;
  };
  using enum DataType;
  EXPECT_EQ(result(int8, Reduce::avg, {0xfd, 0}), 0xfe);  // -3 / 2 is -2.
  EXPECT_EQ(result(uint8, Reduce::avg, {200, 100}), 150);
  EXPECT_EQ(result(int8, Reduce::avg, {100, 100}), 100);
  EXPECT_EQ(result(uint64, Reduce::avg, {~0ULL, ~0ULL, ~3ULL}), ~1ULL);
  EXPECT_EQ(result(bfloat16, Reduce::avg, {0x7f7f, 0x7f7f}), 0x7f7f);
  EXPECT_EQ(result(float32, Reduce::avg, {0x7f7fffff, 0x7f7fffff}), 0x7f7fffff);
  EXPECT_EQ(result(float32, Reduce::avg, {1, 1, 1}), 1);
  EXPECT_EQ(result(int64, Reduce::avg, {1ULL << 60, 2}), (1ULL << 59) + 1);
  EXPECT_EQ(result(uint64, Reduce::max, {1ULL << 63, 1}), 1ULL << 63);
  EXPECT_EQ(result(float32, Reduce::min, {0, 0x80000000}), 0x80000000);
  EXPECT_EQ(result(float32, Reduce::max, {0xff800001, 0x7f800000}), 0x7fc00000);
  EXPECT_EQ(result(float16, Reduce::sum, {0x6800, 0x3c00, 0x3c00}), 0x6801);  // 2048 + 1 + 1
  EXPECT_EQ(result(float16, Reduce::avg, {0x7bff, 0x7bff}), 0x7bff);   // No overflow on the way.
  EXPECT_EQ(result(bfloat16, Reduce::sum, {0x4381, 0x3f80}), 0x4382);  // 258 + 1 ties up to 260.
  EXPECT_EQ(result(boolean, Reduce::prod, {2, 4}), 1);
}

TEST_P(Kernels, RoundEverySixteenBitValueToNearestEven) {
  for (const DataType type : {DataType::float16, DataType::bfloat16}) {
    const HalfTable& table = HalfTable::of(type);
    const Elements all = every_half();
    // Half the gap to the next value makes a tie, and a little more or less breaks it.
    Elements half_gap, above, below, shuffled = all;
    for (const std::uint64_t bits : all) {
      const float gap = table.value((bits + 1) % 65536) - table.value(bits);
      half_gap.push_back(table.nearest(gap / 2));
      above.push_back(table.nearest(gap / 4096));
      below.push_back(table.nearest(-gap / 4096));
    }
    std::shuffle(shuffled.begin(), shuffled.end(), random_);
    EXPECT_TRUE(matches_reference({type, Reduce::sum}, {all}));
    EXPECT_TRUE(matches_reference({type, Reduce::sum}, {all, half_gap}));
    EXPECT_TRUE(matches_reference({type, Reduce::sum}, {all, half_gap, above}));
    EXPECT_TRUE(matches_reference({type, Reduce::sum}, {all, half_gap, below}));
    for (const Reduce op : {Reduce::sum, Reduce::prod, Reduce::min, Reduce::max}) {
      EXPECT_TRUE(matches_reference({type, op}, {all, shuffled}));
    }
  }
}

TEST_P(Kernels, CopyExactlyTheBytesAskedFor) {
  for (const std::size_t bytes : {0, 1, 63, 64, 1023, 1024, 1025, 4159, 12288, 12545, 20001}) {
    const Elements values = random_values(DataType::uint8, bytes, random_);
    for (std::size_t offset = 0; offset < 64; ++offset) {
      for (const Stores stores : {Stores::cached, Stores::streamed}) {
        Buffer from(values, 1, random_() % 64);
        Buffer to(Elements(bytes), 1, offset);
        kernels().copy(from.data(), to.data(), bytes, stores);
        kernels().finish_streaming();
        ASSERT_EQ(std::memcmp(from.data(), to.data(), bytes), 0) << bytes << " at " << offset;
        ASSERT_TRUE(to.markers_intact()) << bytes << " at " << offset;
      }
    }
  }
}

TEST_P(Kernels, KeepTheFirstSourceAndThenOverwriteItForTheNextSend) {
  for (const std::size_t bytes : {0, 1, 63, 255, 256, 1023, 1025, 9001, 13001}) {
    const std::vector<Elements> inputs = random_inputs(DataType::uint8, 3, bytes);
    for (std::size_t offset = 0; offset < 64; offset += 7) {
      for (const Stores stores : {Stores::cached, Stores::streamed}) {
        Buffer first(inputs[0], 1, random_() % 64);
        Buffer second(inputs[1], 1, random_() % 64);
        Buffer next(inputs[2], 1, random_() % 64);
        Buffer sum(Elements(bytes), 1, offset);
        Buffer kept(Elements(bytes), 1, offset % 2 == 0 ? offset : random_() % 64);
        const std::byte* sources[] = {first.data(), second.data()};
        const detail::RecvSend recv_send{next.data(), first.data()};
        kernel(DataType::uint8,
               Reduce::sum)({sources, 2, sum.data(), bytes, 1, stores, recv_send, kept.data()});
        kernels().finish_streaming();
        for (std::size_t i = 0; i < bytes; ++i) {
          ASSERT_EQ(sum.element(i), (inputs[0][i] + inputs[1][i]) % 256) << i << " of " << bytes;
          ASSERT_EQ(kept.element(i), inputs[0][i]) << i << " of " << bytes;
          ASSERT_EQ(first.element(i), inputs[2][i]) << i << " of " << bytes;
        }
        ASSERT_TRUE(sum.markers_intact() && kept.markers_intact() && first.markers_intact());
      }
    }
  }
}

TEST(Dispatch, GivesEachInstructionSetItsOwnKernelsAndPrefersTheBest) {
  const detail::Kernels* best = &detail::best_kernels();
  std::set<const detail::Kernels*> seen;
  // Lower bits are better.
  for (std::int64_t left = hwy::SupportedTargets() & HWY_TARGETS; left != 0; left &= left - 1) {
    hwy::SetSupportedTargetsForTest(left & -left);
    EXPECT_EQ(&detail::best_kernels() == best, seen.empty());
    EXPECT_TRUE(seen.insert(&detail::best_kernels()).second);
  }
  hwy::SetSupportedTargetsForTest(0);
}

template <class Half>
void check_scalar_conversions() {
  const HalfTable& table = HalfTable::of(data_type_of<Half>());
  for (const std::uint64_t bits : every_half()) {
    const float value = table.value(bits);
    const auto widened = static_cast<float>(std::bit_cast<Half>(static_cast<std::uint16_t>(bits)));
    if (std::isnan(value)) {
      ASSERT_TRUE(std::isnan(widened)) << bits;
    } else {
      ASSERT_EQ(std::bit_cast<std::uint32_t>(widened), std::bit_cast<std::uint32_t>(value)) << bits;
    }
    // Above the largest value, the gap is the same as below it.
    float gap = table.value((bits + 1) % 65536) - value;
    if (std::isinf(gap)) gap = value - table.value(bits - 1);
    const float tie = value + gap / 2;
    for (const float x : {value, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)}) {
      const std::uint16_t nearest = table.nearest(x);
      const InMode in_mode(every_mode.at(bits % every_mode.size()));
      ASSERT_EQ(Half(x).bits, nearest) << bits;
    }
  }
}

TEST(Float16, ConvertsEveryValueAndRoundsToNearestEven) { check_scalar_conversions<Float16>(); }
TEST(BFloat16, ConvertsEveryValueAndRoundsToNearestEven) { check_scalar_conversions<BFloat16>(); }

}  // namespace
}  // namespace shoal::test
