// A rank that shrinks, destroys or is interrupted is seen by whoever waits for it, in any group.
#include <array>
#include <future>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

// Well within the tests' timeout, which is what each of these situations would otherwise cost.
constexpr double promptly = 10;

TEST(Teardown, AnUnusedReceiveOrSendIsCancelledAlone) {
  for (const bool finalizes : {false, true}) {
    const std::vector<Communicator> ranks = init_all(3);
    const auto group_of = [&](int rank) { return ranks[rank].subgroup({0, 1, 2}); };
    const Communicator sender = group_of(1);
    const Communicator receiver = group_of(2);
    std::array data{0};
    const Handle wanted = receiver.async().recv(data, 1);
    std::vector<int> unused(100'000);
    const Latch cancelled;
    {
      const Communicator leaver = group_of(0);
      for (const Handle& each : {leaver.async().recv(unused, 1), leaver.async().send(unused, 2)}) {
        each.then([=](const std::exception_ptr& error) {
          if (throws([&] { std::rethrow_exception(error); }, ErrorCode::cancelled))
            cancelled.arrive();
        });
      }
      if (finalizes) leaver.finalize();
      EXPECT_EQ(cancelled.arrivals(), finalizes ? 2 : 0);
    }
    EXPECT_EQ(cancelled.arrivals(), 2);
    EXPECT_FALSE(wanted.wait_for(150ms));
    sender.send(std::array{5}, 2);
    wanted.wait();
    EXPECT_EQ(data[0], 5);
  }
}

TEST(Teardown, AReceiveThatIsOpenWhenItsPeerLeavesFailsAlone) {
  std::vector<Communicator> ranks = init_all(3);
  std::array data{0};
  const Latch ended;
  const Handle unused = ranks[0].async().recv(data, 2);
  unused.then([=](const std::exception_ptr& /*error*/) { ended.arrive(); });
  ranks.pop_back();
  ended.wait();
  EXPECT_TRUE(throws([&] { unused.wait(); }, ErrorCode::peer_left, {"rank 2 left"}));
  ranks[1].send(std::array{5}, 0);
  ranks[0].recv(data, 1);
  EXPECT_EQ(data[0], 5);
}

TEST(Teardown, FinalizeWaitsForALatePeer) {
  on_threads(3, [](auto& world) {
    // Rank 2 is no member, and may wait for rank 0 meanwhile.
    if (world.rank() == 2) return world.barrier();
    const Communicator pair = world.subgroup({0, 1});
    // Nor is it a deadlock that rank 1 has begun a call, as long as it does not wait for it.
    const Handle early = world.rank() == 1 ? world.async().barrier() : Handle();
    if (world.rank() == 1) sleep_for(400ms);
    std::array data{world.rank() + 1};
    pair.async().all_reduce(data, data);
    pair.finalize();
    EXPECT_EQ(data[0], 3);
    world.rank() == 1 ? early.wait() : world.barrier();
  });
}

TEST(Teardown, FinalizeAndAPeerThatWaitsElsewhereBothFail) {
  for (const bool receives : {false, true}) {
    const Latch failed;
    const Latch began;
    on_threads(2, [&](auto& world) {
      const Communicator other = world.subgroup({0, 1}, {.name = "other"});
      began.arrive();
      std::array data{0};
      if (world.rank() == 0) {
        const Handle pending = other.async().barrier();
        other.finalize();
        EXPECT_TRUE(throws([&] { pending.test(); }, ErrorCode::aborted, {"rank 1"}));
      } else {
        EXPECT_TRUE(throws([&] { receives ? world.recv(data, any_source) : world.barrier(); },
                           ErrorCode::peer_left, {"rank 0 is destroying \"other\""}));
      }
      EXPECT_LT(began.seconds_since_last_arrival(), promptly);
      failed.arrive();
      failed.wait(2);
    });
  }
}

TEST(Teardown, ShrinkReleasesThoseWhoWaitInOtherGroups) {
  for (const char* algorithm : {"mesh", "ring"}) {
    on_threads(4, [&](auto& world) {
      const Communicator all = world.subgroup({0, 1, 2, 3}, {.algorithm = algorithm});
      const Communicator spared = world.subgroup({0, 1, 2, 3});
      std::vector<int> data(10);
      const auto wait_elsewhere = [&] {
        if (world.rank() == 3) return world.subgroup({3, 2}).recv(data, 1);
        all.all_reduce(data, data);
      };
      if (world.rank() == 1) {
        EXPECT_TRUE(throws(wait_elsewhere, ErrorCode::aborted, {"is shrinking \"world\""}));
      } else if (world.rank() == 3) {
        EXPECT_TRUE(throws(wait_elsewhere, ErrorCode::aborted, {"rank 2 of the job", "shrinking"}));
      } else if (world.rank() == 2) {
        // It stands between rank 1 and the rank that never makes this call.
        all.async().all_reduce(data, data);
      }
      const Communicator shrunk = world.shrink();
      check_works(shrunk);
      check_works(spared);
      all.abort();
    });
  }
}

TEST(Teardown, ShrinkSparesThoseThatItLeavesOut) {
  on_threads(3, [](auto& world) {
    if (world.rank() == 1) sleep_for(400ms);
    if (world.rank() != 2) {
      const Communicator shrunk = world.shrink({2});
      EXPECT_TRUE(shrunk.world_ranks() == std::vector({0, 1}));
      check_works(shrunk);
    }
    check_works(world);
    EXPECT_TRUE(throws([&] { world.shrink({world.rank()}); }, ErrorCode::invalid_argument));
    EXPECT_TRUE(throws([&] { world.shrink({3}); }, ErrorCode::invalid_argument, {"no rank 3"}));
  });
}

TEST(Teardown, ShrinkLeavesOutARankThatHasOnlyDestroyedTheGroup) {
  const Latch shrunk;
  on_threads(3, [&](auto& world) {
    std::optional<Communicator> group = world.subgroup({0, 1, 2});
    if (world.rank() == 1) {
      sleep_for(100ms);
      group.reset();
      return shrunk.wait(2);
    }
    EXPECT_TRUE(group->shrink().world_ranks() == std::vector({0, 2}));
    shrunk.arrive();
  });
}

TEST(Teardown, ShrinkNamesWhoNeverCalls) {
  const std::vector<Communicator> ranks = init_all(2, {.timeout = 200ms});
  EXPECT_TRUE(throws([&] { ranks[0].shrink(); }, ErrorCode::timeout, {"waiting for rank 1"}));
}

struct Interruption {};
thread_local bool has_signal = false;

// While it lives, a blocked thread that has set `has_signal` throws.
struct SignalCheck {
  SignalCheck() {
    set_interrupt_check([] {
      if (std::exchange(has_signal, false)) throw Interruption();
    });
  }
  ~SignalCheck() { set_interrupt_check(nullptr); }
};

TEST(Interrupt, EndsEveryKindOfWait) {
  const SignalCheck check;
  std::array data{0};
  const std::vector<std::function<void(const Communicator&)>> waits{
      [](auto& world) { world.barrier(); },
      [&](auto& world) { world.async().recv(data, 1).wait(); }, [](auto& world) { world.shrink(); },
      [](auto& world) {
        world.async().barrier();
        world.finalize();
      },
      [](auto& world) {
        const Stream stream;
        stream.on(world).barrier();
        stream.synchronize();
      }};
  for (const auto& wait : waits) {
    const std::vector<Communicator> ranks = init_all(2);
    has_signal = true;
    EXPECT_THROW(wait(ranks[0]), Interruption);
    const auto twice = [&] {
      for (int calls = 0; calls < 2; ++calls) ranks[1].barrier();
    };
    EXPECT_TRUE(throws(twice, ErrorCode::aborted, {"rank 0"}));
  }
  has_signal = true;
  EXPECT_THROW(Event::pending().wait(), Interruption);
}

TEST(Interrupt, ReachesOtherGroupsUntilTheRankCallsAgain) {
  const SignalCheck check;
  const Latch told;
  on_threads(2, [&](auto& world) {
    const Communicator first = world.subgroup({0, 1});
    const Communicator second = world.subgroup({0, 1});
    if (world.rank() == 0) {
      has_signal = true;
      EXPECT_THROW(first.barrier(), Interruption);
      told.wait();
    } else {
      EXPECT_TRUE(
          throws([&] { second.barrier(); }, ErrorCode::aborted, {"rank 0 was interrupted"}));
      told.arrive();
    }
    check_works(world);
    if (world.rank() == 0) sleep_for(2300ms);
    check_works(world);
  });
}

TEST(Interrupt, IsSeenByARankThatWasInterruptedLongBefore) {
  const std::vector<Communicator> ranks = init_all(2);
  ranks[0].subgroup({0}).interrupt();
  sleep_for(5100ms);
  ranks[1].subgroup({1}).interrupt();
  EXPECT_TRUE(throws([&] { ranks[0].barrier(); }, ErrorCode::aborted, {"rank 1 was interrupted"}));
}

}  // namespace
}  // namespace shoal::test
