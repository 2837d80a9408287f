// However links fail, at most one side shrinks. After real deaths, any survivors do.
#include <algorithm>
#include <array>

#include "hosts/cluster.hpp"

namespace shoal::test {
namespace {

void take_down(int host) { configure("ip", "link set dev " + Cluster::port(host) + " down"); }

// Shrinks again after each further death, as a program should. Returns nothing in a minority.
std::optional<Communicator> shrink_if_majority(const Communicator& group) {
  for (;;) {
    try {
      return group.shrink();
    } catch (const Error& error) {
      if (error.code() == ErrorCode::peer_died) continue;
      EXPECT_TRUE(throws([] { throw; }, ErrorCode::system, {"may be running", "majority"}));
      return std::nullopt;
    }
  }
}

// The ranks that go on, or none.
std::vector<int> ranks_after_shrinking(const Communicator& group) {
  const std::optional survivors = shrink_if_majority(group);
  if (!survivors) return {};
  run_case(*survivors, {.floats = Floats::exact});
  return survivors->world_ranks();
}

// No rank exits before all have tried, since an exit would make its end certain.
void check_partition(const Cluster& cluster, const Placement& placement,
                     const std::function<void()>& cut, const std::vector<int>& majority,
                     bool talks_first = true) {
  setenv("SHOAL_KEEPALIVE", "1", 1);
  const int size = static_cast<int>(placement.size());
  const Latch ready;
  const Latch is_cut;
  const Latch decided;
  Job job = cluster.launch(placement, [&](const Job::Self& self) {
    const Communicator world = init({.timeout = 20s});
    if (talks_first) world.barrier();
    ready.arrive();
    is_cut.wait();
    const bool goes_on = std::count(majority.begin(), majority.end(), self.rank) != 0;
    EXPECT_EQ(ranks_after_shrinking(world), goes_on ? majority : std::vector<int>());
    decided.arrive();
    decided.wait(size);
  });
  ready.wait(size);
  cut();
  is_cut.arrive();
  job.finish();
}

TEST(Partition, OfTwoEqualSidesLetsNeitherShrink) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    check_partition(cluster, {0, 0, 1, 1}, [] { take_down(1); }, {});
  });
}

TEST(Partition, InOneDirectionLetsOnlyTheMajorityShrink) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    check_partition(cluster, {0, 1, 2}, [] { Cluster::drop_towards(0); }, {1, 2});
  });
}

TEST(Partition, ByARouteThatRejectsIsNoDeath) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    const auto cut = [&] {
      for (const int host : {0, 1}) {
        cluster.on_host(
            host, [&] { configure("ip", "route add prohibit " + cluster.address(1 - host)); });
      }
    };
    check_partition(cluster, {0, 1}, cut, {}, false);
  });
}

void check_firewall(const std::string& answer, const Placement& placement,
                    const std::vector<int>& majority, bool talks_first) {
  Cluster::with({.hosts = 2}, [&](const Cluster& cluster) {
    if (!on_path("nft")) GTEST_SKIP() << "this needs nft";
    const auto cut = [&] {
      for (const int host : {0, 1}) {
        const std::string rules =
            "add table ip t; add chain ip t c { type filter hook input priority 0; };"
            "add rule ip t c iif eth0 tcp flags & rst == 0 reject with " +
            answer;
        cluster.on_host(host, [&] { EXPECT_EQ(run_program({"nft", rules}).status, 0); });
      }
    };
    check_partition(cluster, placement, cut, majority, talks_first);
  });
}

TEST(Partition, ByAFirewallThatResetsIsNoDeath) {
  check_firewall("tcp reset", {0, 1}, {}, true);
  // Some pairs across the cut have never been connected, and see only a refusal.
  check_firewall("tcp reset", {0, 0, 0, 0, 1, 1, 1}, {0, 1, 2, 3}, true);
}

TEST(Partition, ByAFirewallThatRefusesEvenTheFirstConnectionIsNoDeath) {
  check_firewall("icmp port-unreachable", {0, 1}, {}, false);
}

// Rank 2 reaches both, so the two sides overlap.
TEST(Partition, BetweenTwoRanksAloneLeavesOneJob) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    setenv("SHOAL_KEEPALIVE", "1", 1);
    const Latch ready;
    const Latch cut;
    const Latch decided;
    const Latch went_on;
    Job job = cluster.launch({0, 1, 2}, [&](const Job::Self& self) {
      const Communicator world = init({.timeout = 20s});
      world.barrier();
      ready.arrive();
      cut.wait();
      const std::vector ranks = ranks_after_shrinking(world);
      if (!ranks.empty()) went_on.arrive();
      EXPECT_TRUE(ranks.empty() ? self.rank != 2 : ranks.size() == 2 && ranks[1] == 2);
      decided.arrive();
      decided.wait(3);
    });
    ready.wait(3);
    cluster.on_host(0, [&] { configure("ip", "route add blackhole " + cluster.address(1)); });
    cut.arrive();
    job.finish();
    EXPECT_EQ(went_on.arrivals(), 2);
  });
}

// Rank 2 sleeps through the cut, and then finds only resets, or closed ports.
TEST(Partition, ThatHealsAfterOneSideHasGoneOnLeavesTheOtherAMinority) {
  for (const bool majority_exits : {false, true}) {
    Cluster::with({.hosts = 3}, [&](const Cluster& cluster) {
      const Latch ready;
      const Latch cut;
      const Latch decided;
      const Latch healed;
      Job job = cluster.launch({0, 1, 2}, [&](const Job::Self& self) {
        if (self.rank != 2) setenv("SHOAL_KEEPALIVE", "1", 1);
        const Communicator world = init({.timeout = 20s});
        world.barrier();
        ready.arrive();
        (self.rank == 2 ? healed : cut).wait();
        EXPECT_EQ(ranks_after_shrinking(world),
                  self.rank == 2 ? std::vector<int>() : std::vector({0, 1}));
        decided.arrive();
        if (!majority_exits) decided.wait(3);
      });
      ready.wait(3);
      Cluster::drop_towards(2);
      cut.arrive();
      decided.wait(2);
      for (int rank = 0; majority_exits && rank < 2; ++rank) job.wait(rank);
      Cluster::restore(2);
      healed.arrive();
      job.finish();
    });
  }
}

TEST(Partition, AfterAShrinkCountsOnlyItsSurvivors) {
  Cluster::with({.hosts = 4}, [](const Cluster& cluster) {
    setenv("SHOAL_KEEPALIVE", "1", 1);
    const Latch ready;
    const Latch cut;
    const Latch decided;
    Job job = cluster.launch({0, 1, 2, 3, 3}, [&](const Job::Self& self) {
      const Communicator world = init({.timeout = 20s});
      world.barrier();
      ready.arrive();
      cut.wait();
      const std::optional three = shrink_if_majority(world);
      EXPECT_EQ(three.has_value(), self.rank < 3);
      ready.arrive();
      cut.wait(2);
      // The first minority tries again, and would be a majority together with the second.
      EXPECT_EQ(ranks_after_shrinking(three.value_or(world)),
                self.rank < 2 ? std::vector({0, 1}) : std::vector<int>());
      decided.arrive();
      decided.wait(5);
    });
    for (const int round : {1, 2}) {
      ready.wait(5 * round);
      take_down(4 - round);
      cut.arrive();
    }
    job.finish();
  });
}

TEST(Quorum, IsNotNeededAfterRealDeathsWhetherOrNotTheRanksHadTalked) {
  Cluster::with({.hosts = 4}, [](const Cluster& cluster) {
    for (const int calls : {0, 1, 100}) {
      const Latch ready;
      const Latch killed;
      Job job = cluster.launch({0, 1, 2, 3, 3}, [&](const Job::Self& self) {
        const Communicator world = init({.timeout = 20s});
        for (int call = 0; call < calls; ++call) world.barrier();
        ready.arrive();
        killed.wait();
        EXPECT_EQ(world.shrink().world_ranks(), std::vector{self.rank});
        EXPECT_LT(killed.seconds_since_last_arrival(), 2);
      });
      ready.wait(5);
      for (const int rank : {0, 2, 3, 4}) job.kill(rank);
      killed.arrive();
      job.finish();
    }
  });
}

}  // namespace
}  // namespace shoal::test
