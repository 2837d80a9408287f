// Blocking collectives between threads.
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

using C = Collective;

void for_each_reduction(const std::function<void(DataType, Reduce)>& visit) {
  for (int type = 0; type < data_type_count; ++type) {
    for (int op = 0; op < reduce_count; ++op) {
      if (can_reduce(DataType(type), Reduce(op))) visit(DataType(type), Reduce(op));
    }
  }
}

template <class T>
T reduced(const Communicator& world, Reduce op, std::array<T, 3> by_rank) {
  std::array data = {by_rank[world.rank()]};
  world.all_reduce(data, data, op);
  return data[0];
}

TEST(Collectives, AreExactAroundEveryThresholdForOneToNineRanks) {
  for (int size = 1; size <= 9; ++size) {
    const auto sizes = threshold_sizes(size <= 3 ? 256 * kib : sanitized ? 4 * kib : 64 * kib);
    on_threads(size, [&](auto& world) { sweep(world, sizes); });
  }
}

TEST(Collectives, AreExactForManyRanks) {
  for (const int size : {16, 33}) {
    on_threads(size, [](auto& world) { sweep(world, {0, 9, sanitized ? 300 : 5000}); });
  }
}

TEST(Collectives, AreExactWithAboutOneElementOrOneChunkForEachRank) {
  for (const std::size_t size : {2, 3, 5, 8}) {
    on_threads(static_cast<int>(size), [&](auto& world) {
      for (const std::size_t slice : {1, 58, 1024, 4096, 16384}) {
        for (const std::size_t count : {slice * size - 1, slice * size, slice * size + 1}) {
          for (const C collective : {C::all_reduce, C::reduce, C::broadcast}) {
            run_case(world, {.collective = collective,
                             .count = count,
                             .root = 1,
                             .in_place = count % 2 == 0,
                             .seed = count});
          }
        }
      }
    });
  }
}

TEST(Collectives, AreExactWithEveryForcedAlgorithm) {
  for (const char* algorithm : {"mesh", "mesh star", "ring", "rhd", "nhr"}) {
    for (const int size : {1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 33}) {
      if (sanitized && size > 7) break;
      std::vector<std::size_t> sizes = {3, 250};
      if (size <= 16) sizes.insert(sizes.end(), {0, 5001});
      if (size <= (sanitized ? 3 : 7)) sizes.push_back(64 * kib + 1);
      on_threads(size,
                 [&](auto& world) {
                   SCOPED_TRACE(algorithm);
                   sweep(world, sizes, {.floats = Floats::exact});
                   if (size > (sanitized ? 3 : 9)) return;
                   // Several chunks in each slice, and a tail.
                   for (const C collective : {C::all_reduce, C::reduce, C::broadcast}) {
                     run_case(world, {.collective = collective,
                                      .count = std::size_t{40'000} * size + 1,
                                      .type = DataType::int32,
                                      .op = Reduce::avg,
                                      .root = size / 2,
                                      .in_place = size % 2 == 0});
                   }
                 },
                 {.algorithm = algorithm});
    }
  }
}

TEST(Collectives, ReduceEveryTypeWithEveryOperator) {
  for (const int size : {1, 2, 3, 5}) {
    on_threads(size, [&](auto& world) {
      std::uint64_t seed = 0;
      for_each_reduction([&](DataType type, Reduce op) {
        for (const C collective :
             {C::all_reduce, C::reduce, C::reduce_scatter, C::reduce_scatter_v}) {
          for (const std::size_t count : {7, 4500}) {
            run_case(world, {.collective = collective,
                             .count = count,
                             .type = type,
                             .op = op,
                             .root = size - 1,
                             .in_place = mix(++seed) % 2 == 0,
                             .seed = seed});
          }
        }
      });
    });
  }
}

TEST(Collectives, ForcedAlgorithmsReduceEveryTypeWithEveryOperator) {
  const auto body = [](const Communicator& world) {
    for_each_reduction([&](DataType type, Reduce op) {
      run_case(world, {.count = 1100, .type = type, .op = op, .floats = Floats::exact});
    });
  };
  for (const char* algorithm : {"ring", "rhd", "nhr"})
    on_threads(5, body, {.algorithm = algorithm});
}

TEST(Collectives, TakeUnalignedPointersAndAnyMixOfBuffers) {
  for (const int size : {2, 3, 4}) {
    on_threads(size, [](auto& world) {
      for (const Memory memory : {Memory::allocator, Memory::mixed}) {
        sweep(world, threshold_sizes(64 * kib), {.memory = memory, .unaligned = true});
      }
    });
  }
}

TEST(Collectives, IntegersAreExactAndWrap) {
  on_threads(3, [](auto& world) {
    constexpr std::int64_t beyond_double = (std::int64_t{1} << 53) + 1;
    constexpr std::uint64_t top = std::uint64_t{1} << 63;
    constexpr std::int32_t most = std::numeric_limits<std::int32_t>::max();
    EXPECT_EQ(reduced<std::int64_t>(world, Reduce::sum, {beyond_double, 1, 1}), beyond_double + 2);
    EXPECT_EQ(reduced<std::int64_t>(world, Reduce::avg, {3 * beyond_double, 1, 1}), beyond_double);
    EXPECT_EQ(reduced<std::uint64_t>(world, Reduce::max, {5, top + 1, top}), top + 1);
    EXPECT_EQ(reduced<std::uint64_t>(world, Reduce::min, {top + 1, 5, top}), 5U);
    EXPECT_EQ(reduced<std::uint64_t>(world, Reduce::sum, {top, top + 3, 4}), 7U);
    EXPECT_EQ(reduced<std::int32_t>(world, Reduce::sum, {most, 1, 1}), -most);
    EXPECT_EQ(reduced<std::int8_t>(world, Reduce::prod, {16, 9, 1}), -112);
    EXPECT_EQ(reduced<std::int32_t>(world, Reduce::avg, {-1, 0, 0}), -1);
    EXPECT_EQ(reduced<std::int32_t>(world, Reduce::avg, {2, 2, 1}), 1);
    EXPECT_EQ(reduced<std::uint8_t>(world, Reduce::avg, {200, 100, 1}), 100);
    EXPECT_TRUE(reduced<bool>(world, Reduce::sum, {true, false, true}));
    EXPECT_FALSE(reduced<bool>(world, Reduce::prod, {true, false, true}));
  });
}

TEST(Collectives, NaNPropagatesAndInfinitiesAndZerosKeepTheirSigns) {
  on_threads(3, [](auto& world) {
    constexpr double infinity = std::numeric_limits<double>::infinity();
    for (const Reduce op : {Reduce::sum, Reduce::prod, Reduce::min, Reduce::max, Reduce::avg}) {
      for (int holder = 0; holder < 3; ++holder) {
        std::array values = {1.0F, -2.0F, 0.0F};
        values[holder] = std::nanf("");
        EXPECT_TRUE(std::isnan(reduced(world, op, values))) << to_string(op);
      }
    }
    EXPECT_TRUE(std::isnan(reduced<double>(world, Reduce::sum, {infinity, 1, -infinity})));
    EXPECT_EQ(reduced<double>(world, Reduce::sum, {1, -infinity, 1}), -infinity);
    EXPECT_TRUE(std::signbit(reduced<double>(world, Reduce::min, {0.0, -0.0, 0.0})));
    EXPECT_FALSE(std::signbit(reduced<double>(world, Reduce::max, {-0.0, 0.0, -0.0})));
  });
}

TEST(Collectives, FloatsAreAddedInRankOrderAndRoundedOnce) {
  on_threads(3, [](auto& world) {
    EXPECT_EQ(reduced<float>(world, Reduce::sum, {1, 1e8F, -1e8F}), 0);
    EXPECT_EQ(reduced<float>(world, Reduce::sum, {1e8F, -1e8F, 1}), 1);
    // Rounding after each addition would lose both ones.
    const BFloat16 one(1.0F);
    EXPECT_EQ(float(reduced<BFloat16>(world, Reduce::sum, {BFloat16(256.0F), one, one})), 258);
  });
}

// One seed gives the same leading values at every count, and the reference knows no count.
void check_bits_at_every_size(const Communicator& world) {
  for (const DataType type : {DataType::bfloat16, DataType::float16, DataType::float32}) {
    for (const std::size_t count : {1, 50, 3000, 200'001}) {
      run_case(world, {.count = count, .type = type});
      run_case(world, {.collective = C::reduce, .count = count, .type = type, .root = 2});
    }
  }
}

TEST(Collectives, ValuesGiveTheSameBitsAloneAndInALargeMessage) {
  on_threads(5, check_bits_at_every_size);
}

TEST(Collectives, ReproducibleModeKeepsTheBitsWhateverIsForced) {
  setenv("SHOAL_REPRODUCIBLE", "1", 1);
  for (const char* algorithm : {"ring", "rhd", "nhr"}) {
    on_threads(5, check_bits_at_every_size, {.algorithm = algorithm});
  }
}

TEST(Collectives, ReduceLeavesTheOtherRanksBuffersUnchanged) {
  const auto body = [](const Communicator& world) {
    for (const std::size_t count : {5, 100'000}) {
      const std::vector<int> own(count, world.rank() + 1);
      std::vector<int> in = own;
      std::vector<int> out(count, -1);
      const bool root = world.rank() == 2;
      world.reduce(in, out, 2);
      EXPECT_TRUE(in == own && out == std::vector<int>(count, root ? 15 : -1));
      world.reduce(in, in, 2);
      EXPECT_TRUE(in == (root ? out : own));
    }
  };
  for (const char* algorithm : {"", "ring", "rhd"}) on_threads(5, body, {.algorithm = algorithm});
}

TEST(Collectives, NoRankLeavesABarrierBeforeAllHaveEntered) {
  for (const char* algorithm : {"", "mesh", "nhr"}) {
    const Latch entered;
    const auto body = [&](const Communicator& world) {
      for (int late = 0; late < world.size(); ++late) {
        if (world.rank() == late) sleep_for(3ms);
        entered.arrive();
        world.barrier();
        EXPECT_GE(entered.arrivals(), (late + 1) * world.size());
      }
    };
    on_threads(7, body, {.algorithm = algorithm});
  }
}

TEST(Collectives, TakeAnyContiguousRangeAndEmptyBuffers) {
  on_threads(2, [](auto& world) {
    const std::array<double, 2> own = {world.rank() + 0.5, world.rank() + 10.0};
    Vector<double> whole(4);
    world.all_gather(own, whole);
    EXPECT_TRUE(whole == Vector<double>({0.5, 10, 1.5, 11}));

    double part[2] = {};
    world.reduce_scatter(std::span<const double>(whole), part);
    EXPECT_TRUE(part[0] == 2 * own[0] && part[1] == 2 * own[1]);

    std::string text = world.rank() == 1 ? "hello" : ".....";
    world.broadcast(text, 1);
    EXPECT_EQ(text, "hello");

    std::vector<float> none;
    world.all_reduce(none, none);
    world.all_to_all(none, none);
    world.all_gather_v(none, none, std::vector<std::size_t>{0, 0});
  });
}

TEST(Collectives, ARankWithEqualPartsMatchesPeersWithUnequalOnes) {
  on_threads(3, [](auto& world) {
    const int rank = world.rank();
    for (const std::size_t count : {3, 1000, 300'000}) {
      std::vector<std::size_t> counts(3, count);
      if (rank != 0) counts[3 - rank] = 2 * count + 1;
      std::vector<std::uint64_t> in;
      std::vector<std::uint64_t> expected;
      for (int peer = 0; peer < 3; ++peer) {
        for (std::size_t i = 0; i < counts[peer]; ++i) {
          in.push_back(mix(3 * rank + peer, i));
          expected.push_back(mix(3 * peer + rank, i));
        }
      }
      std::vector<std::uint64_t> out(in.size());
      world.all_to_all_v(in, counts, out, counts);
      EXPECT_TRUE(out == expected) << count;
      world.all_to_all_v(in, counts, in, counts);
      EXPECT_TRUE(in == expected) << count << ", in place";
    }
  });
}

TEST(Collectives, InputPartsMayOverlapEachOther) {
  on_threads(3, [](auto& world) {
    const std::vector<int> in = {world.rank(), 7};
    const std::vector<std::size_t> counts(3, 2);
    const std::vector<std::size_t> same_place(3, 0);
    std::vector<int> out(6);
    world.all_to_all_v(in, {counts, same_place}, out, counts);
    EXPECT_TRUE(out == std::vector<int>({0, 7, 1, 7, 2, 7}));
  });
}

TEST(Allocator, GivesAlignedSeparateMemoryToAnyThread) {
  in_parallel(3, [](int thread) {
    std::array<Vector<std::uint8_t>, 16> live;
    for (int step = 0; step < 1000; ++step) {
      const std::uint64_t random = mix(thread, step);
      Vector<std::uint8_t>& block = live[random % live.size()];
      ASSERT_TRUE(block.empty() || std::memcmp(&block[0], &block[0] + 1, block.size() - 1) == 0);
      block = Vector<std::uint8_t>(1 + (random >> 16) % (step % 50 == 0 ? 100'000 : 2000), step);
      ASSERT_EQ(reinterpret_cast<std::uintptr_t>(block.data()) % 64, 0U);
    }
  });
}

}  // namespace
}  // namespace shoal::test
