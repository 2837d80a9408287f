// Averages that fit their type, 16-bit floats that are rounded once, and bits that no thread's
// floating-point mode changes.
#include <array>
#include <limits>

#include "shoal/explain.hpp"
#include "support/float_modes.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {

constexpr std::array reducing{Collective::all_reduce, Collective::reduce,
                              Collective::reduce_scatter, Collective::reduce_scatter_v};
constexpr std::array flat_algorithms{"", "mesh two-shot", "ring", "rhd", "nhr"};

template <class T>
T reduce_one(const Communicator& world, Reduce op, T own) {
  std::array data{own};
  world.all_reduce(data, data, op);
  return data[0];
}

template <class T>
void check_average_of_extremes(const Communicator& world) {
  for (const T value : {std::numeric_limits<T>::max(), std::numeric_limits<T>::lowest()}) {
    EXPECT_EQ(reduce_one(world, Reduce::avg, value), value) << to_string(data_type_of<T>());
  }
  if constexpr (std::is_integral_v<T>) {
    constexpr T most = std::numeric_limits<T>::max();
    constexpr T least = std::numeric_limits<T>::min();
    const int odd_one = world.rank() == 1 ? 1 : 0;
    EXPECT_EQ(reduce_one<T>(world, Reduce::avg, most - odd_one), most - 1);
    EXPECT_EQ(reduce_one<T>(world, Reduce::avg, least + odd_one), least);
  }
}

template <class... Ts>
void check_averages_of_extremes(const Communicator& world) {
  (check_average_of_extremes<Ts>(world), ...);
}

TEST(Averages, OfTheLargestValuesAreThoseValuesUnderEveryAlgorithm) {
  const auto body = [](const Communicator& world) {
    check_averages_of_extremes<std::int8_t, std::int16_t, std::int32_t, std::int64_t, std::uint8_t,
                               std::uint16_t, std::uint32_t, std::uint64_t>(world);
    EXPECT_EQ(reduce_one(world, Reduce::avg, Float16(65504.0F)).bits, 0x7bff);
    EXPECT_EQ(reduce_one(world, Reduce::avg, BFloat16(0x1.fep127F)).bits, 0x7f7f);
    EXPECT_EQ(reduce_one(world, Reduce::avg, Float16(0x1p-24F)).bits, 1);
    EXPECT_EQ(reduce_one(world, Reduce::avg, BFloat16(0x1p-133F)).bits, 1);
    EXPECT_EQ(reduce_one(world, Reduce::avg, -0x1.8p127F), -0x1.8p127F);
    EXPECT_EQ(reduce_one(world, Reduce::avg, 0x1.8p1023), 0x1.8p1023);
  };
  for (const char* algorithm : flat_algorithms) {
    SCOPED_TRACE(algorithm);
    for (const int size : {2, 3, 4, 7}) on_threads(size, body, {.algorithm = algorithm});
  }
  if (!sanitized) on_threads(33, body);
}

TEST(SixteenBitFloats, NeitherOverflowNorRoundOnTheWayUnderEveryAlgorithm) {
  const auto body = [](const Communicator& world) {
    // Each rank takes each place, so that every order of pairs occurs.
    for (int iteration = 0; iteration < 4; ++iteration) {
      const auto own = [&](std::array<float, 4> all) {
        return all.at((world.rank() + iteration) % 4);
      };
      const auto of = [&](Reduce op, auto value) { return float(reduce_one(world, op, value)); };
      EXPECT_EQ(of(Reduce::sum, Float16(own({60000, 60000, -60000, -59968}))), 32);
      EXPECT_EQ(of(Reduce::sum, BFloat16(own({256, 1, 1, 0}))), 258);
      EXPECT_EQ(of(Reduce::prod, Float16(own({1024, 1024, 0x1p-10F, 3}))), 3072);
    }
  };
  for (const char* algorithm : flat_algorithms) on_threads(4, body, {.algorithm = algorithm});
}

TEST(PartialResults, AreRightInMessagesOfSeveralChunks) {
  const auto body = [](const Communicator& world) {
    std::uint64_t seed = 0;
    for (const DataType type : {DataType::int8, DataType::uint16, DataType::int64,
                                DataType::float16, DataType::bfloat16, DataType::float64}) {
      for (const Collective collective : reducing) {
        const bool whole = collective == Collective::all_reduce || collective == Collective::reduce;
        ++seed;
        run_case(world, {.collective = collective,
                         .count = 70'000 / size_of(type) * (whole ? world.size() : 1) + 1,
                         .type = type,
                         .op = Reduce::avg,
                         .root = 1,
                         .in_place = mix(seed) % 2 == 0,
                         .memory = Memory::mixed,
                         .unaligned = mix(seed, 1) % 2 == 0,
                         .floats = Floats::exact,
                         .seed = seed});
      }
    }
  };
  for (const char* algorithm : {"ring", "rhd", "nhr"}) {
    on_threads(sanitized ? 3 : 5, body, {.algorithm = algorithm});
  }
}

// The trial's reference is computed before the mode is set.
void run_in_mode(const Communicator& world, const Case& what, Mode mode) {
  const Trial trial(what, world);
  {
    const InMode in_mode(mode);
    trial.start(world);
    EXPECT_TRUE(in_mode.is_intact());
  }
  trial.check();
}

TEST(FloatMode, OfAnyRankChangesNoBitAndIsLeftAsItWas) {
  setenv("SHOAL_REPRODUCIBLE", "1", 1);
  on_threads(3, [](const Communicator& world) {
    for (std::size_t iteration = 0; iteration < every_mode.size(); ++iteration) {
      for (const DataType type :
           {DataType::float16, DataType::bfloat16, DataType::float32, DataType::float64}) {
        for (const Reduce op : {Reduce::sum, Reduce::prod, Reduce::avg}) {
          run_in_mode(world, {.count = iteration % 2 == 0 ? 50U : 5000U, .type = type, .op = op},
                      every_mode.at((iteration + world.rank()) % every_mode.size()));
        }
      }
    }
  });
}

// A rank's own threads inherit the mode of the thread that starts them.
TEST(FloatMode, OfTheLibrarysThreadsChangesNoBit) {
  setenv("SHOAL_REPRODUCIBLE", "1", 1);
  setenv("SHOAL_THREADS", "2", 1);
  for (const Mode mode : {Mode::flushing, Mode::upward, Mode::trapping}) {
    const std::vector<Communicator> ranks = [&] {
      const InMode in_mode(mode);
      return init_all(2);
    }();
    in_parallel(2, [&](int rank) {
      const Communicator& world = ranks[rank];
      run_in_mode(world, {.count = mib, .op = Reduce::avg}, mode);
      // Rank 0 does not wait until the call is over, so its reduction is left to another thread.
      const Trial trial({.count = 2000}, world);
      if (rank == 1) sleep_for(20ms);
      const Handle handle = trial.start(world.async());
      if (rank == 0) sleep_for(100ms);
      handle.wait();
      trial.check();
    });
  }
}

TEST(FloatMode, ChangesNoPrediction) {
  setenv("SHOAL_COSTS", "waiting=1.1,moving=0.7", 1);
  setenv("SHOAL_BANDWIDTH", "eth0=0.3Gbit,eth1=0.7Gbit", 1);
  const auto predictions = [](Mode mode) {
    std::vector<Explanation> all;
    {
      const InMode in_mode(mode);
      all.push_back(explain({.ranks = 7, .bytes = 100'000}));
      all.push_back(explain({.ranks = 5, .bytes = 64 * mib, .hosts = {0, 1, 2, 0, 1}}));
      EXPECT_TRUE(in_mode.is_intact());
    }
    std::vector<double> numbers;
    for (const Explanation& each : all) {
      for (const auto& candidate : each.candidates) numbers.push_back(candidate.seconds());
      numbers.push_back(each.lanes[0].share);
    }
    return numbers;
  };
  for (const Mode mode : every_mode) EXPECT_EQ(predictions(mode), predictions(Mode::standard));
}

}  // namespace
}  // namespace shoal::test
