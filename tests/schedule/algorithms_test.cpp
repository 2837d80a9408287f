#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "jobs.hpp"

namespace shoal::detail::test {
namespace {

constexpr int max_proved = 33;

void prove(const Algorithm& algorithm, int ranks, int root) {
  const auto violation = verify(expected_of(algorithm, root), schedules_of(algorithm, ranks, root));
  EXPECT_FALSE(violation) << label(algorithm, ranks, root) << ": " << violation->message;
}

TEST(Algorithms, AreProvedForOneTo33RanksAndEveryRoot) {
  for (const Algorithm* algorithm : every_algorithm()) {
    for (int ranks = 1; ranks <= max_proved; ++ranks) {
      if (!algorithm->serves(ranks)) continue;
      for (int root = 0; root < (has_root(algorithm->collective) ? ranks : 1); ++root) {
        prove(*algorithm, ranks, root);
      }
    }
  }
}

TEST(Algorithms, AreProvedForSomeLargerCounts) {
  for (const Algorithm* algorithm : every_algorithm()) {
    for (const int ranks : {63, 64, 100}) prove(*algorithm, ranks, ranks / 3);
  }
}

TEST(Algorithms, GiveTheRightNumbersUnderRandomTiming) {
  std::mt19937 random(1);
  for (const Algorithm* algorithm : every_algorithm()) {
    for (int ranks = 1; ranks <= 17; ++ranks) {
      if (!algorithm->serves(ranks)) continue;
      const int root = static_cast<int>(random() % ranks);
      const Schedules schedules = schedules_of(*algorithm, ranks, root);
      EXPECT_EQ(run_on_numbers(expected_of(*algorithm, root), schedules, random), "")
          << label(*algorithm, ranks, root);
    }
  }
}

TEST(Registry, ListsMeshFirstAndDistinctNamesForEveryCollective) {
  for (int index = 0; index < collective_count; ++index) {
    const auto collective = static_cast<Collective>(index);
    SCOPED_TRACE(to_string(collective));
    const auto algorithms = algorithms_for(collective);
    EXPECT_EQ(algorithms.empty(), is_point_to_point(collective));
    if (algorithms.empty()) continue;
    const auto is_mesh = [](const Algorithm& each) { return each.family == Family::mesh; };
    EXPECT_TRUE(is_mesh(algorithms.front()));
    EXPECT_TRUE(std::is_partitioned(algorithms.begin(), algorithms.end(), is_mesh));
    // A call's signature has five bits for the position.
    EXPECT_LE(algorithms.size(), 32);
    std::set<std::string> names;
    for (const Algorithm& each : algorithms) names.insert(each.name());
    EXPECT_EQ(names.size(), algorithms.size());
  }
}

struct Message {
  int round;
  int distance;  // To the receiver, counted upward round the ring.
  std::vector<int> slices;
};

std::vector<Message> messages_of(const Schedules& schedules, int rank) {
  const int ranks = static_cast<int>(schedules.size());
  std::vector<Message> messages;
  for (const Step& step : schedules[rank].steps) {
    if (!step.sends()) continue;
    std::vector<int> slices(step.slices.count);
    for (int i = 0; i < step.slices.count; ++i) slices[i] = step.slices.at(i, schedules[0].slices);
    for (const StepOperand& to : step.destinations) {
      messages.push_back({step.round, (to.peer - rank + ranks) % ranks, slices});
    }
  }
  return messages;
}

int slices_in(const std::vector<Message>& messages) {
  int slices = 0;
  for (const Message& each : messages) slices += static_cast<int>(each.slices.size());
  return slices;
}

int ceil_log2(int ranks) {
  int rounds = 0;
  while (1 << rounds < ranks) ++rounds;
  return rounds;
}

TEST(Nhr, TakesCeilLog2RoundsAndSendsEachRankPMinusOneSlices) {
  for (const auto& [collective, phases] : {std::pair(Collective::reduce_scatter, 1),
                                           {Collective::all_gather, 1},
                                           {Collective::all_reduce, 2}}) {
    for (int ranks = 2; ranks <= 70; ++ranks) {
      const Algorithm& nhr = find_algorithm(collective, "nhr");
      const Schedules schedules = schedules_of(nhr, ranks);
      ASSERT_EQ(schedules[0].rounds, phases * ceil_log2(ranks)) << label(nhr, ranks);
      for (int rank = 0; rank < ranks; ++rank) {
        ASSERT_EQ(slices_in(messages_of(schedules, rank)), phases * (ranks - 1))
            << label(nhr, ranks);
      }
    }
  }
}

TEST(Nhr, HasOnePowerOfTwoDistanceARoundAndGivesTheNearestTheMost) {
  for (const Collective collective : {Collective::reduce_scatter, Collective::all_gather}) {
    for (int ranks = 2; ranks <= 70; ++ranks) {
      const Algorithm& nhr = find_algorithm(collective, "nhr");
      SCOPED_TRACE(label(nhr, ranks));
      std::vector<Message> messages = messages_of(schedules_of(nhr, ranks), 0);
      ASSERT_EQ(std::ssize(messages), ceil_log2(ranks));
      for (int round = 0; round < std::ssize(messages); ++round) {
        EXPECT_EQ(messages[round].round, round);
      }
      // The all-gather runs backwards, in time and round the ring.
      if (collective == Collective::all_gather) {
        std::reverse(messages.begin(), messages.end());
        for (Message& each : messages) each.distance = ranks - each.distance;
      }
      for (int i = 0; i < std::ssize(messages); ++i) {
        EXPECT_EQ(messages[i].distance, 1 << i);
        EXPECT_LE(messages[i].slices.size(), messages[std::max(i - 1, 0)].slices.size());
      }
    }
  }
}

// A slice that is k ranks short of its owner hops by the lowest set bit of k, which is the parent
// in a binomial tree. As that holds for every owner, the trees are rotations of each other.
TEST(Nhr, MovesEachSliceUpABinomialTreeRootedAtItsOwner) {
  for (int ranks = 2; ranks <= max_proved; ++ranks) {
    const Schedules schedules =
        schedules_of(find_algorithm(Collective::reduce_scatter, "nhr"), ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<int> hops(ranks);
      for (const Message& message : messages_of(schedules, rank)) {
        EXPECT_EQ(message.distance, 1 << message.round);
        for (const int owner : message.slices)
          hops[(owner - rank + ranks) % ranks] += message.distance;
      }
      for (int k = 0; k < ranks; ++k) ASSERT_EQ(hops[k], k & -k) << ranks << " ranks, k = " << k;
    }
  }
}

TEST(Broadcast, DeliversEachSliceOnceToEachOtherRank) {
  for (const Algorithm& algorithm : algorithms_for(Collective::broadcast)) {
    for (int ranks = 2; ranks <= max_proved; ++ranks) {
      const Schedules schedules = schedules_of(algorithm, ranks, ranks / 2);
      int sent = 0;
      for (int rank = 0; rank < ranks; ++rank) sent += slices_in(messages_of(schedules, rank));
      EXPECT_EQ(sent, (ranks - 1) * schedules[0].slices) << label(algorithm, ranks, ranks / 2);
    }
  }
}

TEST(Ring, SendsOnlyToTheNextRank) {
  for (const Algorithm* algorithm : every_algorithm()) {
    if (algorithm->family != Family::ring) continue;
    const Schedules schedules = schedules_of(*algorithm, 7, 3);
    EXPECT_EQ(schedules[0].rounds, algorithm->collective == Collective::all_reduce ? 12 : 6);
    for (int rank = 0; rank < 7; ++rank) {
      for (const Message& each : messages_of(schedules, rank)) EXPECT_EQ(each.distance, 1);
    }
  }
}

TEST(Rhd, TakesTwoMoreRoundsToFoldExtraRanks) {
  const Algorithm& rhd = find_algorithm(Collective::all_reduce, "rhd");
  for (const auto& [ranks, rounds] : {std::pair(2, 2), {3, 4}, {8, 6}, {9, 8}, {15, 8}, {16, 8}}) {
    EXPECT_EQ(rhd.build({0, ranks}).rounds, rounds) << ranks << " ranks";
  }
}

// The proof shows that zero-copy sends are safe. This shows that enough sends are zero-copy.
TEST(ZeroCopy, CoversEveryMeshSendThatIsNotARace) {
  const auto all_zero_copy = [](Collective collective, const char* name, bool in_place) {
    const Schedule schedule = find_algorithm(collective, name).build({0, 5});
    const std::vector<bool> zero_copy = zero_copy_steps(schedule, in_place);
    for (std::size_t index = 0; index < zero_copy.size(); ++index) {
      if (zero_copy[index] != schedule.steps[index].sends()) return false;
    }
    return true;
  };
  for (const bool in_place : {false, true}) {
    EXPECT_TRUE(all_zero_copy(Collective::all_reduce, "mesh two-shot", in_place));
    EXPECT_TRUE(all_zero_copy(Collective::all_gather, "mesh", in_place));
    EXPECT_TRUE(all_zero_copy(Collective::reduce_scatter, "mesh", in_place));
    EXPECT_TRUE(all_zero_copy(Collective::broadcast, "mesh", in_place));
    EXPECT_EQ(all_zero_copy(Collective::all_reduce, "mesh one-shot", in_place), !in_place);
    EXPECT_EQ(all_zero_copy(Collective::all_to_all, "mesh", in_place), !in_place);
  }
}

}  // namespace
}  // namespace shoal::detail::test
