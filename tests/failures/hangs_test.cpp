// Hangs that threads can show: aborts, departures, timeouts and cycles.
#include <array>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

TEST(Abort, ReleasesABlockedThreadWithoutThePeersHelp) {
  const std::vector<Communicator> ranks = init_all(2);
  for (const Collective collective : {Collective::all_reduce, Collective::send}) {
    const Communicator group = ranks[0].subgroup({0, 1});
    const Case what{.collective = collective, .count = 100'000, .root = 1};
    const Latch aborted;
    in_parallel(2, [&](int thread) {
      if (thread == 0) {
        EXPECT_TRUE(throws([&] { run_case(group, what); }, ErrorCode::aborted));
      } else {
        sleep_for(100ms);
        aborted.arrive();
        group.abort();
      }
      EXPECT_LT(aborted.seconds_since_last_arrival(), 1);
    });
    // The peer learns of it even though it makes the group only now.
    const auto come_late = [&] {
      const Communicator late = ranks[1].subgroup({0, 1});
      run_case(late, what);
      // A network has already copied all that the call needs, but a zero-copy send is revoked.
      if (over_network()) late.barrier();
    };
    EXPECT_TRUE(throws(come_late, ErrorCode::aborted, {"rank 0 aborted"}));
  }
  in_parallel(2, [&](int rank) { check_works(ranks[rank]); });
}

TEST(Abort, FailsThePeersForGoodAndSparesOtherGroups) {
  const Latch aborted;
  on_threads(4, [&](auto& world) {
    const Communicator child = world.subgroup({0, 1, 2, 3});
    EXPECT_FALSE(world.error());
    child.barrier();
    if (world.rank() == 2) {
      sleep_for(50ms);
      aborted.arrive();
      world.abort();
    } else {
      EXPECT_TRUE(throws([&] { run_case(world, {}); }, ErrorCode::aborted, {"rank 2 aborted"}));
      EXPECT_LT(aborted.seconds_since_last_arrival(), 1);
    }
    ASSERT_TRUE(world.error());
    EXPECT_TRUE(throws([&] { std::rethrow_exception(world.error()); }, ErrorCode::aborted));
    EXPECT_TRUE(throws([&] { world.send(std::array{1}, 0); }, ErrorCode::aborted));
    EXPECT_TRUE(throws([&] { world.async().barrier().wait(); }, ErrorCode::aborted));
    world.abort();
    check_works(child);
  });
}

TEST(Abort, EndsEveryAsynchronousCall) {
  const std::vector<Communicator> ranks = init_all(2);
  std::array data = {0};
  const Latch failed;
  const std::array handles = {ranks[0].async().barrier(), ranks[0].async().barrier(),
                              ranks[0].async().recv(data, any_source)};
  for (const Handle& handle : handles) {
    handle.then([=](const std::exception_ptr& error) {
      if (error) failed.arrive();
    });
  }
  ranks[0].abort();
  for (const Handle& handle : handles) {
    EXPECT_TRUE(throws([&] { handle.test(); }, ErrorCode::aborted));
    EXPECT_TRUE(throws([&] { handle.wait_for(1s); }, ErrorCode::aborted));
  }
  failed.wait(3);
}

// Between threads, peers read each other's buffers. A late read would give a wrong result, or a
// sanitizer's report.
TEST(Abort, FreesTheBuffersAtOnceWhateverThePeersAreDoing) {
  on_threads(3, [](auto& world) {
    for (std::uint64_t seed = 0; seed < (sanitized ? 40 : 200); ++seed) {
      const Communicator group = world.subgroup({0, 1, 2});
      const Case what{.collective = every_collective[seed % every_collective.size()],
                      .count = 100'000,
                      .root = static_cast<int>(seed % 3),
                      .seed = seed};
      const Trial trial(what, group);
      world.barrier();
      try {
        const Handle handle = trial.start(group.async());
        if (world.rank() == 0) {
          handle.wait_for(1us * (mix(seed) % 500));
          group.abort();
          continue;
        }
        handle.wait();
        trial.check();
      } catch (const Error& error) {
        EXPECT_TRUE(error.code() == ErrorCode::aborted) << error.what();
      }
    }
  });
}

TEST(Leaving, AbortsUnfinishedCallsWhoseHandlesAreGone) {
  std::vector<Communicator> ranks = init_all(2);
  const Case what{.count = 100'000};
  {
    const Trial trial(what, ranks[1]);
    trial.start(ranks[1].async());
    ranks.pop_back();
  }
  EXPECT_TRUE(throws([&] { run_case(ranks[0], what); }, std::nullopt, {"rank 1"}));
}

TEST(Leaving, IsNamedAndWhatWasSentStillArrives) {
  const std::vector<Communicator> ranks = init_all(2);
  {
    const Communicator group = ranks[1].subgroup({0, 1});
    group.send(std::vector<int>(200, 7), 0);
    run_case(group, {.collective = Collective::broadcast, .root = 1});
  }
  const Communicator group = ranks[0].subgroup({0, 1});
  run_case(group, {.collective = Collective::broadcast, .root = 1});
  std::vector<int> data(200);
  group.recv(data, 1);
  EXPECT_TRUE(data == std::vector<int>(200, 7));
  EXPECT_TRUE(throws([&] { group.recv(data, 1); }, ErrorCode::peer_left, {"rank 1 left"}));
}

TEST(Leaving, DoesNotDisturbRanksThatDoNotNeedTheLeaver) {
  on_threads(3, [](auto& world) {
    std::array data = {world.rank()};
    if (world.rank() == 0) {
      world.recv(data, any_source);
      EXPECT_EQ(data[0], 1);
    } else if (world.rank() == 1) {
      sleep_for(300ms);
      world.send(data, 0);
    }
  });
}

TEST(Timeout, SaysWhoIsAtWhichCall) {
  const std::vector<Communicator> ranks = init_all(3, {.name = "job", .timeout = 500ms});
  for (int call = 0; call < 6; ++call) {
    const std::array others = {ranks[1].async().barrier(), ranks[2].async().barrier()};
    ranks[0].barrier();
    for (const Handle& handle : others) handle.wait();
  }
  const Latch began;
  began.arrive();
  in_parallel(2, [&](int rank) {
    EXPECT_TRUE(throws([&] { run_case(ranks[rank], {}); }, ErrorCode::timeout,
                       {"all_reduce #7", "\"job\"", "rank 2", "barrier #6"}));
  });
  EXPECT_GE(began.seconds_since_last_arrival(), 0.5);
  EXPECT_LT(began.seconds_since_last_arrival(), 2.5);
  // The latecomer may find all that it needs for this call, but not for the next.
  const auto come_late = [&] {
    run_case(ranks[2], {});
    ranks[2].barrier();
  };
  EXPECT_TRUE(throws(come_late, ErrorCode::timeout));
}

TEST(Timeout, ComesFromTheGroupOrItsParentOrTheEnvironment) {
  setenv("SHOAL_TIMEOUT", "0.1", 1);
  const auto times_out = [](const Communicator& group) {
    std::array data = {0};
    const auto wait = [&] {
      if (!group.async().recv(data, 1).wait_for(1s)) group.abort();
    };
    return throws(wait, ErrorCode::timeout, {"recv", "rank 1"});
  };
  const std::vector<Communicator> hasty = init_all(2);
  const std::vector<Communicator> patient = init_all(2, {.timeout = 100s});
  EXPECT_TRUE(times_out(hasty[0].subgroup({0, 1})));
  EXPECT_TRUE(times_out(hasty[0]));
  EXPECT_TRUE(times_out(patient[0].subgroup({0, 1}, {.timeout = 100ms})));
  EXPECT_FALSE(times_out(patient[0].subgroup({0, 1})));
}

TEST(Timeout, CountsFromTheLastProgress) {
  const auto body = [](const Communicator& world) {
    Handle last;
    for (int call = 0; call < 15; ++call) {
      if (world.rank() == 1) sleep_for(100ms);
      last = world.async().barrier();
    }
    last.wait();
  };
  on_threads(2, body, {.timeout = 1s});
}

TEST(Cycles, AsynchronousCallsOnOverlappingGroupsAllComplete) {
  on_threads(3, [](auto& world) {
    // Each rank first calls the group that it shares with the next, and waits in that order too.
    const int rank = world.rank();
    const std::array groups = {world.subgroup({rank, (rank + 1) % 3}),
                               world.subgroup({(rank + 2) % 3, rank})};
    for (const std::size_t count : {1, 1000, 1'000'000}) {
      const Trial first({.count = count}, groups[0]);
      const Trial second({.count = count}, groups[1]);
      const std::array handles = {first.start(groups[0].async()), second.start(groups[1].async())};
      for (const Handle& handle : handles) handle.wait();
      first.check();
      second.check();
    }
  });
}

TEST(Shrink, AfterAnAbortKeepsEveryRank) {
  on_threads(3, [](auto& world) {
    if (world.rank() == 0) world.abort();
    Communicator group = world;
    for (int again = 0; again < 3; ++again) group = group.shrink();
    EXPECT_EQ(group.world_ranks(), world.world_ranks());
    EXPECT_TRUE(world.error());
    check_works(group);
  });
}

TEST(Shrink, DropsARankThatLeftTheJobAndKeepsTheOrder) {
  std::vector<Communicator> ranks = init_all(4);
  ranks.erase(ranks.begin() + 1);
  in_parallel(3, [&](int index) {
    const Communicator survivors = ranks[index].subgroup({3, 1, 0, 2}).shrink();
    EXPECT_EQ(survivors.world_ranks(), std::vector<int>({3, 0, 2}));
    check_works(survivors);
  });
}

}  // namespace
}  // namespace shoal::test
