// Fused calls give the reference's results, for any size, algorithm, link and way of calling.
#include <array>

#include "fused/cases.hpp"
#include "hosts/cluster.hpp"

namespace shoal::test {
namespace {

constexpr std::array matmuls{Collective::all_gather, Collective::reduce_scatter,
                             Collective::all_reduce};

// The `turn`th of all 24 variants. Sizes take them in turn, or there would be too many cases.
Variant variant_of(int turn) {
  constexpr std::array types{DataType::float16, DataType::bfloat16, DataType::float32};
  return {types.at(turn % 3), (turn & 1) != 0, (turn & 2) != 0, (turn & 4) != 0};
}

void on_rank_counts(const Body& body) {
  on_threads(3, body);
  if (sanitized) return;
  for (const int size : {1, 2}) on_threads(size, body);
  for (const int size : {2, 8}) on_processes(size, body);
}

// Sizes that need several passes and bands, and end in the middle of each.
void check_all(const Communicator& group, int first_turn, int turns) {
  for (int turn = first_turn; turn < first_turn + turns; ++turn) {
    const Variant variant = variant_of(turn);
    check_all_gather_add(group, 1, variant);
    check_all_gather_add(group, 40'001, variant);
    check_add_rms_norm(group, 3, 5, variant);
    check_add_rms_norm(group, 67, 2051, variant);
    if (!has_matmul()) continue;
    check_matmul(group, Collective::all_gather, {139, 263, 3}, variant);
    check_matmul(group, Collective::reduce_scatter, {139, 2, 263}, variant);
    check_matmul(group, Collective::all_reduce, {531, 2, 263}, variant);
  }
}

TEST(Fusions, WorkOverTheLevelsOfAHost) {
  setenv("SHOAL_TEST_MACHINE", "package:2 core:2", 1);
  int turn = 0;
  for (const std::string variant : {"tree", "gather", "chain", "pipeline"}) {
    on_threads(4, [&](const Communicator& world) { check_all(world, turn, 1); },
               {.algorithm = "hierarchical " + variant});
    turn += 5;
  }
  unsetenv("SHOAL_TEST_MACHINE");
}

TEST(AllGatherAdd, IsExactAtAwkwardSizes) {
  on_rank_counts([](const Communicator& world) {
    for (int turn = 0; turn < 24; ++turn) {
      for (const std::size_t count : {0, 1, 57, 1031}) {
        check_all_gather_add(world, count, variant_of(turn));
      }
    }
    for (int turn = 0; turn < (world.size() > 3 ? 1 : 8); ++turn) {
      check_all_gather_add(world, 240 * 256 + turn, variant_of(turn));
    }
  });
}

TEST(AllGatherAdd, IsExactWhenItsStoresBypassTheCache) {
  if (sanitized) return;
  on_processes(2, [](const Communicator& world) {
    for (const int turn : {2, 5, 8, 11}) check_all_gather_add(world, mib + 3, variant_of(turn));
  });
}

TEST(AllGatherAdd, TakesIntegersToo) {
  on_threads(2, [](const Communicator& world) {
    std::vector<int> sum{10, 20, 30, 40};
    world.all_gather_add(std::vector{world.rank(), -7}, sum, sum);
    EXPECT_EQ(sum, (std::vector{10, 13, 31, 33}));
  });
}

TEST(AddRmsNorm, MatchesTheReferenceAtAwkwardSizes) {
  on_rank_counts([](const Communicator& world) {
    for (int turn = 0; turn < 24; ++turn) {
      for (const auto& [rows, columns] : {std::pair{0, 0}, {0, 5}, {1, 1}, {7, 63}, {2, 257}}) {
        check_add_rms_norm(world, rows, columns, variant_of(turn));
      }
    }
    // Rows across chunks and slices, and rows longer than either.
    for (int turn = 0; turn < (world.size() > 3 ? 1 : 8); ++turn) {
      check_add_rms_norm(world, turn % 2 == 0 ? 97 : 2, turn % 2 == 0 ? 1031 : 50'021,
                         variant_of(turn + turn / 2));
    }
  });
}

TEST(Matmul, MatchesTheReferenceAtAwkwardSizes) {
  NEED_ONEDNN();
  on_rank_counts([](const Communicator& world) {
    for (const Collective collective : matmuls) {
      for (int turn = 0; turn < 12; ++turn) {
        for (const Sizes sizes : {Sizes{0, 4, 4}, {2, 0, 3}, {2, 3, 0}, {1, 1, 1}, {3, 37, 19}}) {
          check_matmul(world, collective, sizes, variant_of(turn));
        }
      }
      // Beyond one tile, along each dimension.
      for (int turn = 0; turn < (world.size() == 2 ? 6 : 0); ++turn) {
        for (const Sizes sizes : {Sizes{2053, 2, 3},
                                  {2, 2053, 3},
                                  {2, 3, 4099},
                                  {130, 1031, 2},
                                  {1, 8209, 3},
                                  {1, 3, 16411}}) {
          check_matmul(world, collective, sizes, variant_of(turn));
        }
      }
    }
  });
}

TEST(Fusions, HoldUnderEveryAlgorithm) {
  int turn = 0;
  for (const char* algorithm : {"mesh", "mesh star", "ring", "rhd", "nhr"}) {
    const auto check = [&](const Communicator& world) {
      check_all(world, turn, sanitized ? 1 : 2);
    };
    on_threads(3, check, {.algorithm = algorithm});
    turn += 2;
    if (!sanitized) on_processes(5, check, {.algorithm = algorithm});
  }
}

TEST(Fusions, HoldAcrossHostsAndOnTwoNetworks) {
  Cluster::with({.hosts = 3, .networks = 2}, [](const Cluster& cluster) {
    setenv("SHOAL_SOCKET_IFNAME", "eth0,eth1", 1);
    setenv("SHOAL_BANDWIDTH", "eth0=300Mbit,eth1=100Mbit", 1);
    cluster.run({0, 1, 2, 0}, [](const Communicator& world) {
      int turn = 0;
      for (const char* algorithm : {"concurrent_mesh_nhr", "hierarchical", "mesh", "ring", ""}) {
        const Options options{.name = algorithm, .algorithm = algorithm};
        if (turn < 2 || !sanitized) check_all(world.split(0, 0, options).value(), turn++, 1);
      }
    });
    EXPECT_GT(cluster.bytes_sent(1), 100 * kib);
  });
}

TEST(Fusions, HaveTheSameBitsOnEveryRankAndLinkIfAskedTo) {
  NEED_ONEDNN();
  const Folder folder;
  for (const char* transport : {"shm", "tcp"}) {
    isolated([&] {
      setenv("SHOAL_REPRODUCIBLE", "1", 1);
      setenv("SHOAL_TRANSPORT", transport, 1);
      on_processes(3, [&](const Communicator& world) {
        // Thirds, so that every sum rounds.
        std::vector<double> thirds = values(world.rank(), 300 * 1100);
        for (double& value : thirds) value /= 3;
        const Array in(DataType::float32, thirds);
        const Array out(DataType::float32, 300 * 40);
        const Array residual(DataType::float32, values(9, 300 * 40));
        world.matmul_all_reduce({in.all(), in.part(0, 1100 * 40), 300, 1100, 40}, out.all());
        world.all_reduce_add_rms_norm(out.all(), residual.all(), residual.part(0, 300), 0,
                                      out.all());
        write_file(folder.path(transport + rank_name(world.rank())),
                   {static_cast<const char*>(out.all().data), out.bytes().size()});
      });
    });
  }
  const std::string first = read_file(folder.path("shm" + rank_name(0)));
  ASSERT_EQ(first.size(), 300 * 40 * sizeof(float));
  for (const char* transport : {"shm", "tcp"}) {
    for (const int rank : {0, 1, 2}) {
      EXPECT_TRUE(read_file(folder.path(transport + rank_name(rank))) == first);
    }
  }
}

TEST(Fusions, RunOnStreamsThatOneThreadFillsForAllRanks) {
  NEED_ONEDNN();
  const std::vector<Communicator> ranks = init_all(2);
  const std::vector<float> right{1, 2, 3, 4};
  const std::array<std::vector<float>, 2> lefts{{{1, 0}, {0, 10}}};
  std::array<std::vector<float>, 2> outs{std::vector<float>(4), std::vector<float>(4)};
  const std::array<Stream, 2> streams;
  for (const int rank : {0, 1}) {
    const StreamCalls calls = streams.at(rank).on(ranks[rank]);
    calls.all_gather_matmul({lefts.at(rank), right, 1, 2, 2}, outs.at(rank));
    calls.all_gather_add(lefts.at(rank), outs.at(rank), outs.at(rank));
  }
  // Only asking, so that the products are left to the ranks' own threads.
  for (const int rank : {0, 1}) {
    const Event end = streams.at(rank).record();
    await([&] { return end.test(); });
    EXPECT_EQ(outs.at(rank), (std::vector<float>{2, 2, 30, 50}));
  }
}

TEST(Fusions, RunInAChildThatWasForkedAfterAProduct) {
  NEED_ONEDNN();
  // ThreadSanitizer does not see how OpenMP orders its threads.
  if (sanitized) return;
  const auto multiply = [] {
    const std::vector<float> in(std::size_t{512} * 512, 1);
    std::vector<float> out(in.size());
    init_all(1).front().matmul_all_reduce({in, in, 512, 512, 512}, out);
    EXPECT_EQ(std::count(out.begin(), out.end(), 512), out.size());
  };
  multiply();
  isolated(multiply);
}

}  // namespace
}  // namespace shoal::test

// oneDNN is not instrumented, so the sanitizer cannot see how it orders its threads' first calls.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:libdnnl.so";
}
