// Handles, streams and events.
#include <array>
#include <atomic>
#include <deque>
#include <numeric>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

using C = Collective;
constexpr std::size_t large = 300'000;

// Two ranks that one thread drives.
class Pair : public testing::Test {
 protected:
  std::vector<Communicator> ranks = init_all(2);
};
using Handles = Pair;
using Streams = Pair;

TEST(Async, OneThreadCanStartEveryCallForAllRanksAndOnlyThenWait) {
  const std::vector<Communicator> ranks = init_all(3);
  std::deque<Trial> trials;
  std::vector<Handle> handles;
  for (const Communicator& rank : ranks) {
    for (const C collective : every_collective) {
      for (const std::size_t count : {0, 10, 500, 50'000}) {
        trials.emplace_back(Case{.collective = collective, .count = count, .root = 1}, rank);
        handles.push_back(trials.back().start(rank.async()));
      }
    }
  }
  for (const Handle& handle : handles) handle.wait();
  for (const Trial& trial : trials) trial.check();
}

TEST(Async, CallsProgressWhileNobodyWaits) {
  on_threads(3, [](auto& world) {
    for (const C collective : every_collective) {
      const Trial trial({.collective = collective, .count = large, .root = 2}, world);
      std::atomic<bool> ended = false;
      trial.start(world.async()).then([&](const std::exception_ptr& error) {
        EXPECT_FALSE(error);
        ended = true;
      });
      await([&] { return ended.load(); });
      trial.check();
    }
  });
}

TEST(Async, BlockingCallsTakeTheirTurnBehindAsynchronousOnes) {
  on_threads(3, [](auto& world) {
    for (std::uint64_t seed = 0; seed < 200; seed += 2) {
      const Trial first(random_case(seed, 3), world);
      // Ranks need not agree on the form of a call.
      Handle handle;
      if (mix(seed, world.rank()) % 3 == 0) {
        first.start(world);
      } else {
        handle = first.start(world.async());
      }
      run_case(world, random_case(seed + 1, 3));
      handle.wait();
      first.check();
    }
  });
}

TEST_F(Handles, ReportACallThatWaitsForAPeerAsUnfinished) {
  const Trial own({}, ranks[0]);
  const Handle handle = own.start(ranks[0].async());
  EXPECT_FALSE(handle.test());
  EXPECT_FALSE(handle.wait_for(0s));
  const Latch began;
  began.arrive();
  EXPECT_FALSE(handle.wait_for(30ms));
  EXPECT_GE(began.seconds_since_last_arrival(), 0.03);

  run_case(ranks[1], {});
  EXPECT_TRUE(handle.wait_for(std::chrono::duration<double>::max()));
  EXPECT_TRUE(handle.test());
  handle.wait();
  own.check();
}

TEST_F(Handles, RunEachCallbackOnceAndAtOnceIfTheCallHasEnded) {
  std::atomic<int> runs = 0;
  const auto count = [&](const std::exception_ptr& error) { runs += error ? 100 : 1; };
  const Handle handle = ranks[0].async().barrier();
  handle.then(count);
  handle.then(count);
  EXPECT_EQ(runs, 0);
  ranks[1].barrier();
  await([&] { return runs >= 2; });
  handle.then(count);
  Handle().then(count);
  EXPECT_EQ(runs, 4);
  EXPECT_TRUE(Handle().test() && Handle().wait_for(0s));
}

TEST(Async, ACallbackMayStartFurtherCalls) {
  on_threads(3, [](auto& world) {
    const Trial trial({.count = large}, world);
    std::atomic<bool> ended = false;
    if (world.rank() == 0) sleep_for(20ms);
    world.async().barrier().then([&](const std::exception_ptr& /*error*/) {
      trial.start(world.async()).then([&](const std::exception_ptr& /*error*/) { ended = true; });
    });
    await([&] { return ended.load(); });
    trial.check();
  });
}

// All the calls look alike, so any other order would pair the wrong ones without an error.
TEST(Async, CallsFromCallbacksAndStreamsKeepTheOrderOfTheProgram) {
  constexpr int calls = 600;
  on_threads(3, [&](auto& world) {
    std::vector<int> data(calls);
    std::iota(data.begin(), data.end(), 0);
    const auto reduce = [&](const auto& runner, int index) {
      return runner.all_reduce(std::span(&data[index], 1), std::span(&data[index], 1));
    };
    const std::array<Stream, 2> streams;
    for (int at = 0; at < calls; at += 6) {
      if (mix(at, world.rank()) % 8 == 0) sleep_for(500us);
      reduce(world.async(), at).then([&, at](const std::exception_ptr& /*error*/) {
        reduce(world.async(), at + 1).then([&, at](const std::exception_ptr& /*error*/) {
          reduce(world.async(), at + 2);
        });
        reduce(world.async(), at + 3);
      });
      reduce(streams.at(at / 6 % 2).on(world), at + 4);
      mix(at, world.rank(), 1) % 4 == 0 ? reduce(world, at + 5)
                                        : void(reduce(world.async(), at + 5));
    }
    world.barrier();
    for (int at = 0; at < calls; ++at) ASSERT_EQ(data[at], 3 * at);
  });
}

TEST_F(Handles, ACallbackMayAttachAnotherToALaterCollective) {
  std::atomic<bool> both_ended = false;
  Handle second;
  ranks[0].async().barrier().then([&](const std::exception_ptr& /*error*/) {
    second.then([&](const std::exception_ptr& error) { both_ended = !error; });
  });
  second = ranks[0].async().barrier();
  for (int call = 0; call < 2; ++call) ranks[1].barrier();
  ranks[0].finalize();
  EXPECT_TRUE(both_ended);
}

TEST_F(Handles, ALongQueueOfCallbacksDoesNotOverflowTheStack) {
  const Communicator alone = ranks[0].subgroup({0});
  const Event gate = Event::pending();
  const Stream stream;
  stream.wait(gate);
  stream.on(alone).barrier();
  std::atomic<int> ran = 0;
  const int count = sanitized ? 2000 : 50'000;
  for (int each = 0; each < count; ++each) {
    alone.async().barrier().then([&](const std::exception_ptr& /*error*/) { ++ran; });
  }
  EXPECT_EQ(ran, 0);
  gate.resolve({});
  alone.finalize();
  EXPECT_EQ(ran, count);
}

TEST_F(Streams, ACallBehindOneThatIsNeverReachedTimesOut) {
  ranks[0].set_timeout(200ms);
  const Event gate = Event::pending();
  const Stream stream;
  stream.wait(gate);
  stream.on(ranks[0]).barrier();
  EXPECT_TRUE(throws([&] { ranks[0].barrier(); }, ErrorCode::timeout, {"stream has not reached"}));
  gate.resolve({});
  EXPECT_TRUE(throws([&] { stream.synchronize(); }, ErrorCode::timeout));
}

TEST_F(Handles, RefuseABlockingCallInACallbackWheneverItRuns) {
  const Communicator alone = ranks[0].subgroup({0});
  std::atomic<int> runs = 0;
  const auto block = [&](const std::exception_ptr& /*error*/) {
    EXPECT_TRUE(throws([&] { alone.barrier(); }, ErrorCode::invalid_argument, {"callback"}))
        << "in run " << runs;
    ++runs;
  };
  const Handle handle = ranks[0].async().barrier();
  handle.then(block);
  ranks[1].barrier();
  await([&] { return runs == 1; });
  handle.then(block);
}

TEST_F(Handles, MayBeWaitedForByManyThreads) {
  const Trial own({.count = large}, ranks[0]);
  const Handle handle = own.start(ranks[0].async());
  in_parallel(4, [&](int thread) {
    if (thread == 0) {
      sleep_for(20ms);
      run_case(ranks[1], {.count = large});
    } else {
      handle.wait();
      own.check();
    }
  });
}

TEST_F(Handles, KeepTheirCommunicatorAlive) {
  const Trial own({.count = large}, ranks[1]);
  const Handle handle = own.start(ranks[1].async());
  ranks.pop_back();
  run_case(ranks[0], {.count = large});
  handle.wait();
  own.check();
}

TEST_F(Handles, DoNotKeepTheArraysOfParts) {
  const std::vector<int> one = {1};
  const std::vector<int> two = {2, 3};
  std::vector<int> whole(3);
  std::vector<int> other(3);
  std::vector<std::size_t> counts = {1, 2};
  const Stream stream;
  // Behind a barrier, neither call can start before the array changes.
  ranks[0].async().barrier();
  const Handle handle = ranks[0].async().all_gather_v(one, whole, counts);
  const Stream gate;
  const Communicator side = ranks[1].subgroup({0, 1});
  gate.on(side).barrier();
  stream.wait(gate.record());
  stream.on(ranks[1]).barrier();
  stream.on(ranks[1]).all_gather_v(two, other, counts);
  counts.assign({99, 99});

  const Communicator other_side = ranks[0].subgroup({0, 1});
  other_side.barrier();
  handle.wait();
  stream.synchronize();
  EXPECT_TRUE(whole == std::vector<int>({1, 2, 3}) && other == whole);
}

TEST(Stream, RunsItsItemsInOrderAcrossCommunicators) {
  on_threads(4, [](auto& world) {
    const Communicator half = *world.split(world.rank() / 2);
    std::vector<int> data(5000, world.rank() + 1);
    const Stream stream;
    stream.on(half).all_reduce(data, data);  // 3 or 7
    stream.then([&] { data.back() *= 100; });
    stream.on(world).all_reduce(data, data);
    stream.on(half).all_reduce(data, data);
    stream.synchronize();
    EXPECT_EQ(data.front(), 40);
    EXPECT_EQ(data.back(), 4000);
  });
}

TEST_F(Streams, TakeEveryCallWithoutWaitingAndGoOnWhenDestroyed) {
  std::deque<Trial> trials;
  std::vector<Event> ends;
  for (const Communicator& rank : ranks) {
    const Stream stream;
    for (std::uint64_t seed = 0; seed < 200; ++seed) {
      trials.emplace_back(random_case(seed, 2), rank).start(stream.on(rank));
    }
    ends.push_back(stream.record());
  }
  for (const Event& end : ends) end.wait();
  for (const Trial& trial : trials) trial.check();
}

TEST_F(Streams, WaitForEachOthersEvents) {
  const Stream first;
  const Stream second;
  EXPECT_TRUE(Event().test() && first.record().test());
  first.on(ranks[0]).barrier();
  const Event event = first.record();
  std::atomic<bool> ran = false;
  second.wait(Event());
  second.wait(event);
  second.then([&] { ran = true; });
  EXPECT_FALSE(event.test() || second.record().wait_for(20ms) || ran);

  ranks[1].barrier();
  await([&] { return ran.load(); });
  EXPECT_TRUE(event.test() && event.wait_for(0s));
  second.synchronize();
}

TEST_F(Streams, HoldVeryManyItemsWithoutOverflowingTheStack) {
  const Stream stream;
  const Communicator alone = ranks[0].subgroup({0});
  int runs = 0;
  stream.on(ranks[0]).barrier();
  for (int item = 0; item < 50'000; ++item) {
    stream.on(alone).barrier();
    stream.then([&] { ++runs; });
  }
  ranks[1].barrier();
  stream.synchronize();
  EXPECT_EQ(runs, 50'000);
}

TEST_F(Streams, SkipWhatFollowsAnErrorAndKeepReportingIt) {
  const Stream stream;
  const Stream dependent;
  bool ran = false;
  const Event before = stream.record();
  stream.on(ranks[0]).barrier();
  stream.then([&] { ran = true; });
  const Event after = stream.record();
  dependent.wait(after);
  ranks[1].abort();

  EXPECT_TRUE(throws([&] { after.wait(); }, ErrorCode::aborted));
  EXPECT_TRUE(throws([&] { after.test(); }, ErrorCode::aborted));
  EXPECT_TRUE(throws([&] { dependent.synchronize(); }, ErrorCode::aborted));
  stream.then([&] { ran = true; });
  EXPECT_TRUE(throws([&] { stream.synchronize(); }, ErrorCode::aborted));
  EXPECT_FALSE(ran);
  EXPECT_TRUE(before.test());
}

TEST_F(Streams, WaitForAPendingEventUntilItsPointIsGivenAndReached) {
  const Event pending = Event::pending();
  const Stream waiting;
  waiting.wait(pending);
  EXPECT_FALSE(waiting.record().wait_for(5ms));
  const Stream source;
  source.on(ranks[0]).barrier();
  pending.resolve(source.record());
  EXPECT_FALSE(waiting.record().wait_for(5ms));
  ranks[1].barrier();
  waiting.synchronize();
  EXPECT_TRUE(throws([&] { pending.resolve({}); }, ErrorCode::invalid_argument, {"not pending"}));

  waiting.wait(Event::pending());
  EXPECT_TRUE(throws([&] { waiting.synchronize(); }, ErrorCode::aborted, {"destroyed"}));
}

TEST_F(Streams, CanBeAbortedWhateverTheyWaitFor) {
  const Stream calling;
  calling.abort();
  calling.on(ranks[0]).barrier();
  EXPECT_FALSE(calling.record().test());
  calling.abort();
  EXPECT_TRUE(throws([&] { calling.synchronize(); }, ErrorCode::aborted, {"stream"}));
  EXPECT_TRUE(ranks[0].error());

  const Stream circular;
  const Event pending = Event::pending();
  circular.wait(pending);
  circular.then([] { ADD_FAILURE() << "it was not skipped"; });
  pending.resolve(circular.record());
  circular.abort();
  EXPECT_TRUE(throws([&] { pending.wait(); }, ErrorCode::aborted));
}

TEST_F(Streams, ReleaseAThreadThatDrivesAnotherStreamsCallWhenAborted) {
  const Stream calling;
  const Stream waiting;
  calling.on(ranks[0]).barrier();
  waiting.wait(calling.record());
  in_parallel(2, [&](int thread) {
    if (thread == 0) {
      EXPECT_TRUE(throws([&] { waiting.synchronize(); }, ErrorCode::aborted, {"stream"}));
    } else {
      sleep_for(20ms);
      waiting.abort();
    }
  });
  ranks[1].barrier();
  calling.synchronize();
}

TEST(Stream, FailsIfItWaitsInARing) {
  for (const int length : {1, 2, 7}) {
    const std::vector<Stream> ring(length);
    const Event pending = Event::pending();
    Event last = pending;
    for (const Stream& stream : ring) {
      stream.wait(last);
      last = stream.record();
    }
    pending.resolve(last);
    const Stream outside;
    outside.wait(last);
    EXPECT_TRUE(throws([&] { outside.record().wait_for(5s); }, ErrorCode::timeout, {"ring"}));
    for (const Stream& stream : ring) {
      EXPECT_TRUE(throws([&] { stream.record().wait_for(5s); }, ErrorCode::timeout, {"ring"}));
    }
  }
}

TEST(Stream, ReportsWhatAFunctionThrows) {
  const Stream stream;
  stream.then([] { throw Error(ErrorCode::unsupported, "from the function"); });
  EXPECT_TRUE(throws([&] { stream.synchronize(); }, ErrorCode::unsupported, {"from the function"}));
}

}  // namespace
}  // namespace shoal::test
