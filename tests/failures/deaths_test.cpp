// Ranks that are killed, stopped, gone or never there, and the status of a live job.
#include <array>

#include "support/checks.hpp"

namespace shoal::test {
namespace {

void check_kill(int victim, Remains remains, Memory memory, const Options& options = {}) {
  check_survivors(
      {victim, remains, {.count = mib, .memory = memory, .floats = Floats::exact}},
      [](const Job::Rank& rank) { return Job(4, rank); },
      [&](const Job::Self& self) { return self.join(options); });
}

TEST(Death, SurvivorsNameTheKilledRankAndShrink) {
  check_kill(2, Remains::none, Memory::heap);
  check_kill(3, Remains::none, Memory::allocator);
}

TEST(Death, SurvivorsNameTheKilledRankAndNotTheirNeighbourInARing) {
  check_kill(1, Remains::none, Memory::heap, {.algorithm = "ring"});
}

TEST(Death, OfRankZeroIsLikeAnyOther) { check_kill(0, Remains::none, Memory::mixed); }

TEST(Death, IsSeenWhileTheRankIsAZombie) { check_kill(1, Remains::zombie, Memory::heap); }

TEST(Death, IsSeenWhileTheRanksForkedChildLives) {
  check_kill(0, Remains::forked_child, Memory::heap);
  check_kill(2, Remains::forked_child, Memory::allocator);
}

TEST(Death, ReachesCallsThatNobodyWaitsForAndSparesGroupsWithoutTheRank) {
  const Latch ready;
  Job(3, [&](auto& self) {
    const Communicator world = self.join();
    if (self.rank == 2) {
      ready.wait(2);
      self.die();
    }
    const Communicator pair = world.subgroup({0, 1});
    const Latch ended;
    std::array data = {0};
    const Handle handle = self.rank == 0 ? world.async().recv(data, any_source)
                                         : world.subgroup({2, 1}).async().barrier();
    handle.then([=](const std::exception_ptr& /*error*/) { ended.arrive(); });
    ready.arrive();
    ended.wait();
    EXPECT_LT(ready.seconds_since_last_arrival(), 2);
    EXPECT_TRUE(throws([&] { handle.wait(); }, ErrorCode::peer_died, {"died"}));
    check_works(pair);
  }).finish();
}

TEST(Shrink, CanBeRepeatedAfterAFurtherDeath) {
  const Latch shrinking;
  Job(4, [&](auto& self) {
    const Communicator world = self.join();
    if (self.rank == 3) self.die();
    EXPECT_TRUE(throws([&] { world.barrier(); }, ErrorCode::peer_died, {"rank 3 died"}));
    shrinking.arrive();
    if (self.rank == 0) {
      shrinking.wait(3);
      sleep_for(300ms);
      self.die();
    }
    std::optional<Communicator> survivors;
    try {
      survivors = world.shrink();
    } catch (const Error& error) {
      EXPECT_TRUE(throws([] { throw; }, ErrorCode::peer_died, {"rank 0 died"})) << error.what();
      survivors = world.shrink();
    }
    EXPECT_EQ(survivors->world_ranks(), std::vector<int>({1, 2}));
    check_works(*survivors);
  }).finish();
}

TEST(Shrink, SurvivorsAgreeWheneverRanksDie) {
  for (int seed = 0; seed < 12; ++seed) {
    const std::array victims = {seed % 5, (seed + 1 + seed / 5) % 5};
    const Latch joined;
    Job job(5, [&](auto& self) {
      Communicator group = self.join({.timeout = 10s});
      joined.arrive();
      while (group.size() > 3) {
        try {
          group = group.shrink();
        } catch (const Error& error) {
          if (error.code() != ErrorCode::peer_died) throw;
        }
      }
      std::vector<int> expected = {0, 1, 2, 3, 4};
      for (const int victim : victims) std::erase(expected, victim);
      EXPECT_EQ(group.world_ranks(), expected);
      run_case(group, {});
    });
    joined.wait(5);
    for (const int victim : victims) {
      sleep_for(1us * (mix(seed, victim) % 5000));
      job.kill(victim);
    }
    job.finish();
  }
}

TEST(Stop, ForFiveSecondsIsNoFailure) {
  const Latch busy;
  const Latch resumed;
  Job job(3, [&](auto& self) {
    const Communicator world = self.join();
    busy.arrive();
    for (std::array done = {0}; done[0] == 0; world.all_reduce(done, done, Reduce::min)) {
      run_case(world, {.count = 200'000, .memory = Memory::mixed});
      done[0] = resumed.arrivals();
    }
  });
  busy.wait(3);
  sleep_for(20ms);
  job.stop(1);
  sleep_for(5s);
  job.resume(1);
  resumed.arrive();
  job.finish();
}

TEST(Exit, IsNamedAsLeavingAndWhatWasSentStillArrives) {
  for (const bool cleans_up : {true, false}) {
    const Latch gone;
    Job job(2, [&](auto& self) {
      const Communicator world = self.join();
      const Case broadcast{.collective = Collective::broadcast, .root = 1};
      std::vector<int> data(200, self.rank);
      if (self.rank == 1) {
        world.send(data, 0);
        run_case(world, broadcast);
        if (!cleans_up) std::exit(0);
        return;
      }
      gone.wait();
      sleep_for(200ms);
      run_case(world, broadcast);
      world.recv(data, 1);
      EXPECT_TRUE(data == std::vector<int>(200, 1));
      EXPECT_TRUE(throws([&] { world.barrier(); }, ErrorCode::peer_left, {"rank 1 left"}));
    });
    job.wait(1);
    gone.arrive();
    job.finish();
  }
}

TEST(Exit, WakesThePeersThatWait) {
  const Latch leaving;
  Job(3, [&](auto& self) {
    const Communicator world = self.join();
    if (self.rank == 2) {
      sleep_for(200ms);
      leaving.arrive();
      std::exit(0);
    }
    EXPECT_TRUE(throws([&] { run_case(world, {}); }, ErrorCode::peer_left, {"rank 2 left"}));
    EXPECT_LT(leaving.seconds_since_last_arrival(), 2);
  }).finish();
}

TEST(Exit, RightAfterACollectiveHasStatusZeroEveryTime) {
  for (std::uint64_t seed = 0; seed < 52; ++seed) {
    Job job(3, [&](auto& self) {
      // Destroyed while the process exits, or never.
      static std::optional<Communicator> global;
      const Communicator world = self.join();
      const Trial trial({.collective = every_collective[seed % every_collective.size()],
                         .count = seed < 26 ? 10U : 100'000U,
                         .root = 1,
                         .memory = Memory::mixed,
                         .seed = seed},
                        world);
      if (seed % 2 == 0) global = world.subgroup({0, 1, 2});
      trial.start(global.value_or(world).async()).wait();
      trial.check();
      std::exit(0);
    });
    job.finish();
    for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(job.log(rank), "");
  }
}

TEST(Mismatch, ThatNoRankWaitedForIsAWarningAtDestruction) {
  const Latch called;
  const auto noticed = make_shared_across_fork<std::atomic<bool>>();
  Job job(2, [&](auto& self) {
    const Communicator world = self.join();
    std::array data = {0};
    // Both are the root, so neither waits.
    if (throws([&] { world.broadcast(data, self.rank); }, ErrorCode::mismatch)) *noticed = true;
    called.arrive();
    called.wait(2);
  });
  job.finish();
  EXPECT_TRUE(*noticed ||
              contains(job.log(0) + job.log(1), {"warn", "broadcast #1", "root 0", "root 1"}));
}

TEST(Polling, CompletesTwoHugeSendsThatCross) {
  if (available_memory() < 2048 * mib) GTEST_SKIP() << "needs 2 GiB of free memory";
  on_processes(2, [](auto& world) {
    const int peer = 1 - world.rank();
    std::vector<std::uint64_t> out(32 * mib);
    std::vector<std::uint64_t> in(out.size());
    for (std::size_t index = 0; index < out.size(); ++index) out[index] = index * 2 + world.rank();
    const Handle send = world.async().send(out, peer);
    EXPECT_FALSE(world.rank() == 0 && send.test());
    world.barrier();
    const Handle recv = world.async().recv(in, peer);
    while (!send.test() || !recv.test()) continue;
    std::size_t wrong = 0;
    for (std::size_t index = 0; index < in.size(); ++index) wrong += in[index] != index * 2 + peer;
    EXPECT_EQ(wrong, 0U);
  });
}

// Through root info, and then through a launcher's variables. Each process claims a rank and a
// size.
void expect_failed_start(const std::vector<std::array<int, 2>>& claims, ErrorCode code,
                         Words words) {
  const bool at_once = code != ErrorCode::timeout;
  const Options options{.timeout = at_once ? 20s : 1s};
  const Port port;
  for (const bool launcher : {false, true}) {
    const Latch arrived;
    Job(static_cast<int>(claims.size()), [&](auto& self) {
      const int rank = claims[self.rank][0];
      const int size = claims[self.rank][1];
      if (launcher) set_launcher_variables(rank, size, port.number());
      const RootInfo root = self.root_info();
      const Latch began;
      began.arrive();
      arrived.arrive();
      EXPECT_TRUE(
          throws([&] { launcher ? init(options) : init(root, rank, size, options); }, code, words));
      EXPECT_LT(arrived.seconds_since_last_arrival(), at_once ? 2 : 3);
      EXPECT_GT(began.seconds_since_last_arrival(), at_once ? 0 : 0.5);
    }).finish();
  }
}

TEST(Joining, ListsTheMissingRankAtTheTimeout) {
  expect_failed_start({{0, 4}, {1, 4}, {3, 4}}, ErrorCode::timeout, {"rank 2"});
}

TEST(Joining, NamesRankZeroIfItIsMissing) {
  expect_failed_start({{1, 4}, {2, 4}, {3, 4}}, ErrorCode::timeout, {"rank 0"});
}

TEST(Joining, NamesADuplicateRankAtOnce) {
  expect_failed_start({{0, 3}, {1, 3}, {1, 3}}, ErrorCode::mismatch, {"rank 1"});
  expect_failed_start({{0, 2}, {0, 2}}, ErrorCode::mismatch, {"rank 0"});
}

TEST(Joining, NamesAnotherWorldSizeAtOnce) {
  expect_failed_start({{0, 5}, {1, 7}}, ErrorCode::mismatch, {"5", "7"});
}

}  // namespace
}  // namespace shoal::test
