// Subgroups and splits, between threads.
#include <array>
#include <deque>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

using Ranks = std::vector<int>;

// Checks the numbering against what the members themselves say.
void expect_members(const Communicator& world, const Communicator& group, const Ranks& members) {
  EXPECT_EQ(group.world_ranks(), members);
  ASSERT_EQ(group.size(), std::ssize(members));
  EXPECT_EQ(members[group.rank()], world.rank());
  Ranks gathered(members.size());
  group.all_gather(std::array{world.rank()}, gathered);
  EXPECT_EQ(gathered, members);
  check_works(group);
}

TEST(Subgroup, NumbersItsMembersAsListedAndLeavesOthersOut) {
  on_threads(5, [](auto& world) {
    if (world.rank() % 2 == 0) expect_members(world, world.subgroup({4, 0, 2}), {4, 0, 2});
    expect_members(world, world.subgroup({world.rank()}), {world.rank()});
    expect_members(world, world, {0, 1, 2, 3, 4});
  });
}

TEST(Subgroup, NestsAndOutlivesItsParents) {
  std::vector<Communicator> ranks = init_all(4);
  std::vector<Communicator> pair;
  for (const int rank : {1, 3}) pair.push_back(ranks[rank].subgroup({3, 2, 1}).subgroup({2, 0}));
  ranks.clear();
  in_parallel(2, [&](int rank) {
    EXPECT_EQ(pair[rank].rank(), rank);
    EXPECT_EQ(pair[rank].world_ranks(), Ranks({1, 3}));
    check_works(pair[rank]);
    check_works(pair[rank].subgroup({1, 0}));
  });
}

TEST(Subgroup, IsMatchedByNameAndIdAndThenByOrderOfCreation) {
  const std::vector<Communicator> ranks = init_all(2);
  const std::vector<Options> options = {
      {.name = "a"}, {.name = "b"}, {.name = "a", .id = 7}, {.id = 7}, {}, {}};
  std::vector<Communicator> first;
  for (const Options& each : options) {
    first.push_back(ranks[0].subgroup({0, 1}, each));
    first.back().send(std::array{static_cast<int>(first.size()) - 1}, 1);
  }
  for (const int index : {4, 3, 2, 5, 1, 0}) {
    std::array data = {-1};
    ranks[1].subgroup({0, 1}, options[index]).recv(data, 0);
    EXPECT_EQ(data[0], index);
  }
}

TEST(Subgroup, ChildrenOfDifferentParentsAreDifferentGroups) {
  const std::vector<Communicator> ranks = init_all(2);
  const auto child_of = [&](int rank, const char* parent) {
    return ranks[rank].subgroup({0, 1}, {.name = parent}).subgroup({0, 1});
  };
  child_of(0, "a").send(std::array{1}, 1);
  child_of(0, "b").send(std::array{2}, 1);
  std::array data = {0};
  child_of(1, "b").recv(data, 0);
  EXPECT_EQ(data[0], 2);
  child_of(1, "a").recv(data, 0);
  EXPECT_EQ(data[0], 1);
}

TEST(Subgroup, HasTheNameThatItWasGiven) {
  EXPECT_EQ(init_all(1)[0].name(), "world");
  const Communicator world = init_all(1, {.name = "trainers"})[0];
  EXPECT_EQ(world.name(), "trainers");
  EXPECT_EQ(world.subgroup({0}, {.name = "tp0"}).name(), "tp0");
  EXPECT_EQ(world.split(0, 0, {.name = "dp"})->name(), "dp");
  EXPECT_EQ(world.subgroup({0}, {.name = std::string(500, 'n')}).name(), std::string(500, 'n'));
}

TEST(Subgroup, InheritsTheAlgorithmUnlessItHasItsOwn) {
  // Only rank order gives the reference's bits, so they show whether the ring was used.
  const auto keeps_rank_order = [](const Communicator& group) {
    try {
      run_case(group, {.count = 5000});
    } catch (const Error&) {
      throw;
    } catch (const std::runtime_error&) {
      return false;
    }
    return true;
  };
  const auto body = [&](const Communicator& world) {
    EXPECT_FALSE(keeps_rank_order(world));
    EXPECT_FALSE(keeps_rank_order(world.subgroup({0, 1, 2, 3})));
    EXPECT_TRUE(keeps_rank_order(world.subgroup({0, 1, 2, 3}, {.algorithm = "mesh"})));
  };
  on_threads(4, body, {.algorithm = "ring"});
  setenv("SHOAL_ALGORITHM", "ring", 1);
  on_threads(4, body);
}

TEST(Subgroup, MayBeDestroyedWithItsBuffersAsSoonAsItsOwnCallHasCompleted) {
  on_threads(3, [](auto& world) {
    for (std::uint64_t seed = 0; seed < 1000; ++seed) {
      run_case(world.subgroup({2, 0, 1}), random_case(seed, 3));
    }
  });
}

TEST(Subgroup, AStalledGroupDoesNotHoldUpAnother) {
  const std::vector<Communicator> ranks = init_all(2);
  const Communicator stalled = ranks[0].subgroup({0, 1});
  const Case broadcast{.collective = Collective::broadcast, .count = 10'000};
  std::deque<Trial> trials;
  Handle last;
  for (int call = 0; call < 40; ++call) {
    last = trials.emplace_back(broadcast, stalled).start(stalled.async());
  }
  in_parallel(2, [&](int rank) { check_works(ranks[rank]); });

  const Communicator late = ranks[1].subgroup({0, 1});
  for (int call = 0; call < 40; ++call) run_case(late, broadcast);
  last.wait();
}

TEST(Split, GroupsByColourAndOrdersByKeyAndThenByRank) {
  on_threads(7, [](auto& world) {
    constexpr std::array colours = {1000, 0, 1000, -1, 0, 1000, 5};
    constexpr std::array keys = {3, 0, -8, 0, 0, 3, 0};
    const int colour = colours[world.rank()];
    const std::optional<Communicator> group = world.split(colour, keys[world.rank()]);
    ASSERT_EQ(group.has_value(), colour >= 0);
    if (!group) return;
    expect_members(world, *group,
                   colour == 0   ? Ranks{1, 4}
                   : colour == 5 ? Ranks{6}
                                 : Ranks{2, 0, 5});
  });
}

TEST(Split, NestsAndCanBeRepeated) {
  on_threads(8, [](auto& world) {
    const int rank = world.rank();
    const Communicator half = *world.split(rank % 2, -rank);
    const Communicator again = *world.split(rank % 2, -rank);
    const Handle pending = again.async().barrier();
    const int low = rank / 4 * 4 + rank % 2;
    expect_members(world, *half.split(half.rank() / 2), {low + 2, low});
    pending.wait();
  });
}

TEST(Start, ThreadsMayJoinThroughRootInfoOrAStore) {
  const RootInfo root = make_root_info();
  Folder store;
  in_parallel(3, [&](int rank) {
    check_works(init(root, rank, 3));
    check_works(init(store, rank, 3));
  });
}

}  // namespace
}  // namespace shoal::test
