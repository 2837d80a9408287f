// Wrong results: ranks that disagree, and long runs of random calls.
#include <array>
#include <deque>
#include <numeric>
#include <thread>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

using C = Collective;

// The third call is `odd` on one rank and `usual` on the others. `words` come from both signatures.
void expect_mismatch(const Case& usual, const Case& odd, Words words,
                     const std::vector<int>& sizes = {2, 4}) {
  for (const int size : sizes) {
    const Latch arrived;
    const auto body = [&](const Communicator& world) {
      SCOPED_TRACE(testing::Message() << to_string(usual.collective) << " with root " << usual.root
                                      << ", on rank " << world.rank() << " of " << size);
      const Trial trial(world.rank() == 1 ? odd : usual, world);
      world.barrier();
      world.barrier();
      // No rank's failure may reach a peer that is still in the second call.
      arrived.arrive();
      arrived.wait(size);
      const auto calls = [&] {
        trial.start(world);
        // This rank needed nothing from one that disagrees, so its result must be right.
        trial.check();
        world.barrier();
      };
      EXPECT_TRUE(throws(calls, ErrorCode::mismatch, {"#3", "\"job\"", "rank 1"}));
      EXPECT_LT(arrived.seconds_since_last_arrival(), 1);
      trial.check_guards();
      EXPECT_TRUE(throws([&] { world.barrier(); }, ErrorCode::mismatch, words));
      if (size == 2) {
        EXPECT_TRUE(throws([&] { world.barrier(); }, ErrorCode::mismatch, {"rank 0"}));
      }
    };
    on_threads(size, body, {.name = "job"});
  }
}

TEST(Mismatch, OfTheCountIsNamedOnEveryRank) {
  expect_mismatch({.count = 1000}, {.count = 1001}, {"1000 x float32", "1001 x float32"});
  expect_mismatch({.count = 1000}, {.count = 0}, {"1000 x float32", " 0 x float32"});
  expect_mismatch({.count = 0}, {.count = 1000}, {"1000 x float32", " 0 x float32"});
}

TEST(Mismatch, BetweenATinyAndAHugeCallIsNamed) {
  expect_mismatch({.count = 2}, {.count = 16 * mib, .in_place = true}, {" 2 x", "16777216 x"}, {4});
}

TEST(Mismatch, OfTheCountIsFoundByEveryCollective) {
  for (const C collective : {C::reduce, C::broadcast, C::all_gather, C::reduce_scatter, C::gather,
                             C::scatter, C::all_to_all}) {
    expect_mismatch({.collective = collective, .count = 10},
                    {.collective = collective, .count = 50'000},
                    {std::string(to_string(collective))}, {3});
  }
}

TEST(Mismatch, OfTheTypeIsNamed) {
  expect_mismatch({}, {.type = DataType::int32}, {"float32", "int32"});
}

TEST(Mismatch, OfTheOperatorIsNamed) { expect_mismatch({}, {.op = Reduce::max}, {"sum", "max"}); }

TEST(Mismatch, OfTheCollectiveIsNamed) {
  expect_mismatch({}, {.collective = C::all_gather}, {"all_reduce", "all_gather"});
  expect_mismatch({}, {.collective = C::barrier}, {"all_reduce", "barrier"});
  expect_mismatch({.collective = C::gather}, {.collective = C::scatter}, {"gather", "scatter"});
}

TEST(Mismatch, OfTheRootIsNamedEvenIfNothingIsExchanged) {
  for (const C collective : {C::broadcast, C::reduce}) {
    for (const int root : {0, 1}) {
      expect_mismatch({.collective = collective, .root = root},
                      {.collective = collective, .root = 1 - root}, {"root 0", "root 1"});
    }
  }
}

TEST(Mismatch, OfTheForcedAlgorithmGivesNoWrongResult) {
  on_threads(4, [](auto& world) {
    const auto calls = [&] {
      const Communicator group =
          world.subgroup({0, 1, 2, 3}, {.algorithm = world.rank() == 1 ? "ring" : "nhr"});
      run_case(group, {.count = 4000, .type = DataType::int32});
      group.barrier();
    };
    EXPECT_TRUE(throws(calls, ErrorCode::mismatch, {"algorithm"}));
  });
}

TEST(Mismatch, OfTheOrderOfASubgroupsMembersGivesNoWrongResult) {
  on_threads(3, [](auto& world) {
    const Communicator group =
        world.rank() == 2 ? world.subgroup({1, 0, 2}) : world.subgroup({0, 1, 2});
    EXPECT_TRUE(throws([&] { run_case(group, {.collective = C::all_gather}); }, ErrorCode::mismatch,
                       {"order"}));
  });
}

TEST(Mismatch, OfUnevenCountsIsFoundByThePairThatDisagrees) {
  for (const std::size_t sent : {0, 3, 5, 50'000}) {
    on_threads(3, [&](auto& world) {
      // Rank 1 sends rank 2 something other than the four elements that it expects.
      const std::vector<std::size_t> expected(3, 4);
      const std::vector<std::size_t> counts = {4, 4, world.rank() == 1 ? sent : 4};
      const std::vector<int> in(8 + counts[2], 1);
      std::vector<int> out(13, -1);
      const auto calls = [&] {
        world.all_to_all_v(in, counts, std::span(out).first(12), expected);
        EXPECT_NE(world.rank(), 2);
        world.barrier();
      };
      EXPECT_TRUE(throws(calls, ErrorCode::mismatch, {"all_to_all_v #1", "rank 1", "rank 2"}));
      EXPECT_EQ(out.back(), -1);
    });
  }
}

TEST(Mismatch, IsNoneForAShorterMessageIfTheReceiveTakesFewer) {
  for (const std::size_t count : {0, 7, 9'000, 50'000}) {
    for (const bool sends_first : {false, true}) {
      const std::vector<Communicator> ranks = init_all(2);
      std::vector<int> expected(count), data(60'000, -1);
      std::iota(expected.begin(), expected.end(), 0);
      Handle send;
      if (sends_first) send = ranks[0].async().send(expected, 1);
      const Handle receive =
          ranks[1].async().run({.collective = C::recv, .out = data, .takes_fewer = true});
      if (!sends_first) send = ranks[0].async().send(expected, 1);
      receive.wait();
      send.wait();
      expected.resize(data.size(), -1);
      EXPECT_TRUE(data == expected) << count;
    }
  }
}

TEST(Mismatch, BetweenASendAndItsRecvIsNamed) {
  const auto check = [](Input sent, Words words) {
    const std::vector<Communicator> ranks = init_all(2);
    std::vector<int> data(10, -1);
    const Handle send = ranks[0].async().send(sent, 1);
    EXPECT_TRUE(throws([&] { ranks[1].recv(data, 0); }, ErrorCode::mismatch, words));
    EXPECT_TRUE(data == std::vector<int>(10, -1));
    EXPECT_TRUE(throws([&] { ranks[0].barrier(); }, ErrorCode::mismatch, words));
  };
  check(std::vector<int>(9), {"9 x int32", "10 x int32"});
  check(std::vector<int>(50'000), {"50000 x int32", "10 x int32"});
  check(std::vector<float>(10), {"float32", "int32"});
}

TEST(Mismatch, IsFoundWhileNobodyWaitsAndSparesOtherGroups) {
  const std::vector<Communicator> ranks = init_all(2);
  const std::array groups = {ranks[0].subgroup({0, 1}), ranks[1].subgroup({0, 1})};
  const Latch failed;
  std::array<std::array<int, 1>, 2> data{};
  for (int rank = 0; rank < 2; ++rank) {
    // Each waits for the other to be the root.
    groups[rank].async().broadcast(data[rank], 1 - rank).then([=](const std::exception_ptr& error) {
      EXPECT_TRUE(error && throws([&] { std::rethrow_exception(error); }, ErrorCode::mismatch));
      failed.arrive();
    });
  }
  EXPECT_TRUE(eventually([&] { return failed.arrivals() == 2; }, 1s));
  in_parallel(2, [&](int rank) { check_works(ranks[rank]); });
}

// Up to 64 calls are in flight. The ranks differ in their delays and in the form of each call.
void make_random_calls(const Communicator& group, std::uint64_t seed, int calls) {
  std::deque<Trial> trials;
  std::deque<Handle> handles;
  const auto finish_oldest = [&] {
    handles.front().wait();
    trials.front().check();
    handles.pop_front();
    trials.pop_front();
  };
  try {
    for (int call = 0; call < calls; ++call) {
      const std::uint64_t random = mix(seed, call, group.rank() + 1);
      if (random % 1000 == 0) sleep_for(1us * (random >> 53));
      if (random % 50 == 1) std::this_thread::yield();
      const Trial& trial = trials.emplace_back(random_case(mix(seed, call), group.size()), group);
      const bool blocking = mix(seed, call / 200, group.rank()) % 4 == 0;
      if (blocking) trial.start(group);
      handles.push_back(blocking ? Handle() : trial.start(group.async()));
      if (handles.size() == 64) finish_oldest();
    }
    while (!handles.empty()) finish_oldest();
  } catch (...) {
    group.abort();  // The buffers are about to be freed.
    throw;
  }
}

Body random_calls_on_two_groups(int calls) {
  return [calls](const Communicator& world) {
    const std::array groups = {world, world.subgroup({2, 0, 1})};
    in_parallel(2, [&](int thread) { make_random_calls(groups[thread], thread, calls / 2); });
  };
}

TEST(RandomCalls, AreExactBetweenThreads) {
  on_threads(3, random_calls_on_two_groups(sanitized ? 10'000 : 100'000));
}

TEST(RandomCalls, AreExactBetweenProcesses) {
  on_processes(3, random_calls_on_two_groups(sanitized ? 2000 : 30'000));
}

}  // namespace
}  // namespace shoal::test
