// A rank that keeps arriving late is named, and no other.
#include <gmock/gmock.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "hosts/cluster.hpp"

namespace shoal::test {
namespace {

// Well above what a loaded machine adds to a call.
constexpr std::chrono::duration<double> delay = 40ms;
constexpr int late_calls = 16;

void all_reduce_with_late(const Communicator& group, const std::vector<int>& late,
                          bool is_async = false) {
  std::vector<float> data(256);
  for (int call = 0; call < late_calls; ++call) {
    if (std::ranges::count(late, group.rank()) != 0) sleep_for(delay);
    is_async ? group.async().all_reduce(data, data).wait() : group.all_reduce(data, data);
  }
}

std::vector<int> ranks_named_in(const Communicator& group) {
  std::vector<int> ranks;
  for (const Straggler& each : stragglers(group)) ranks.push_back(each.rank);
  std::ranges::sort(ranks);
  return ranks;
}

// The barriers keep all ranks in the job until one has asked.
void expect_named(const Communicator& group, const std::vector<int>& late) {
  group.barrier();
  if (group.rank() == 1) {
    EXPECT_EQ(ranks_named_in(group), late);
  }
  group.barrier();
}

// On an overloaded machine it may take more calls to stand out from the scheduler's delays.
void expect_late_ranks_named(const Communicator& group, const std::vector<int>& late,
                             bool is_async = false) {
  std::array is_named{0};
  for (int round = 0; round < 6 && is_named[0] == 0; ++round) {
    all_reduce_with_late(group, late, is_async);
    is_named[0] = group.rank() == 1 && ranks_named_in(group) == late ? 1 : 0;
    group.broadcast(is_named, 1);
  }
  if (is_named[0] == 0) expect_named(group, late);
}

TEST(Stragglers, AreNamedWithTheirShareAndLatenessByEveryRank) {
  on_processes(3, [](const Communicator& world) {
    all_reduce_with_late(world, {2});
    world.barrier();
    const std::vector<Straggler> found = stragglers(world);
    if (world.rank() == 0) {
      EXPECT_TRUE(contains(job_status(getpid()), {R"(Straggler in "world": rank 2 arrived last)"}));
    }
    world.barrier();
    ASSERT_EQ(found.size(), 1);
    EXPECT_EQ(found[0].rank, 2);
    EXPECT_EQ(found[0].collective, Collective::all_reduce);
    EXPECT_GT(found[0].share, 0.5);
    EXPECT_GT(found[0].lateness, delay / 2);
    EXPECT_LT(found[0].lateness, 3 * delay);
    EXPECT_THAT(found[0].text, testing::MatchesRegex(
                                   "rank 2 arrived last in [0-9]+% of all-reduces, by [0-9]+ ms"));
  });
}

TEST(Stragglers, AreNotConfusedWithTheNeighboursThatRanksWaitFor) {
  for (const char* algorithm : {"ring", "rhd"}) {
    on_processes(6, [](const Communicator& world) { expect_late_ranks_named(world, {4}); },
                 {.algorithm = algorithm});
  }
}

TEST(Stragglers, AreFoundInAsynchronousCalls) {
  on_threads(
      4, [](const Communicator& world) { expect_late_ranks_named(world, {0}, /*is_async=*/true); },
      {.algorithm = "ring"});
}

TEST(Stragglers, AreFoundOnOtherHostsBehindTheirLeaders) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    cluster.run({0, 0, 1, 1, 2, 2},
                [](const Communicator& world) {
                  expect_late_ranks_named(world, {5});
                  const Communicator again = world.subgroup({0, 1, 2, 3, 4, 5});
                  expect_late_ranks_named(again, {2, 3});
                },
                {.algorithm = "hierarchical"});
  });
}

TEST(Stragglers, OfOneGroupExplainWhoIsLateInAnother) {
  on_processes(4, [](const Communicator& world) {
    const int rank = world.rank();
    const Communicator row = world.subgroup({rank / 2 * 2, rank / 2 * 2 + 1}, {.name = "row"});
    const Communicator column = world.subgroup({rank % 2, rank % 2 + 2}, {.name = "column"});
    for (int step = 0; step < late_calls; ++step) {
      if (rank == 3) sleep_for(delay);
      row.barrier();
      column.barrier();
    }
    world.barrier();
    if (rank == 0) {
      EXPECT_TRUE(contains(
          job_status(getpid()),
          {R"(Straggler in "row": rank 3 )", R"(after waiting for rank 3 in "row": rank 2.)"}));
    }
    world.barrier();
  });
}

TEST(Stragglers, AreNotFoundInAnEvenJob) {
  on_processes(4, [](const Communicator& world) {
    std::vector<float> data(256);
    for (int call = 0; call < 100; ++call) {
      sleep_for(2ms);
      world.all_reduce(data, data);
    }
    expect_named(world, {});
  });
}

TEST(Stragglers, AreNotFoundWhereRanksTakeTurnsToBeLate) {
  on_processes(3, [](const Communicator& world) {
    for (int call = 0; call < 45; ++call) {
      if (call % 3 == world.rank()) sleep_for(5ms);
      world.barrier();
    }
    expect_named(world, {});
  });
}

}  // namespace
}  // namespace shoal::test
