// The tests make their own fabrics, or ask only what holds for any sane one, so that the constants
// of the real one can be refitted.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "jobs.hpp"
#include "select/selector.hpp"

namespace shoal::detail::test {
namespace {

using C = Collective;

Topology on(int ranks, Fabric fabric) { return {ranks, 1, fabric}; }

Fabric only(double Fabric::*price, bool multicast = false) {
  Fabric fabric{};
  fabric.*price = 1;
  fabric.multicast = multicast;
  return fabric;
}

Cost cost(Collective collective, const char* name, const Topology& topology, std::size_t bytes) {
  return cost_of(collective,
                 profile_of(find_algorithm(collective, name), topology, topology.domains()),
                 topology, bytes);
}

const Algorithm& algorithm_for(Collective collective, const Topology& topology, std::size_t bytes,
                               bool floats = false, const Preference& preference = {}) {
  const auto candidates =
      candidates_for(collective, topology, size_class(bytes), floats, preference);
  return *candidates[best_of(candidates)].algorithm;
}

// Calls `check(collective, topology, bytes)` over the real topology.
template <class Check>
void for_all_calls(Check check) {
  for (int index = 0; index < collective_count; ++index) {
    const auto collective = static_cast<Collective>(index);
    if (is_point_to_point(collective)) continue;
    for (const int ranks : {1, 2, 7, 64}) {
      for (const std::size_t bytes : {0, 8, 40'000, 1 << 26}) {
        SCOPED_TRACE(testing::Message()
                     << to_string(collective) << ", " << ranks << " ranks, " << bytes << " B");
        check(collective, Topology::one_host(ranks), bytes);
      }
    }
  }
}

TEST(Cost, MatchesTheTextbookForAllReduce) {
  constexpr double n = 1024;
  constexpr double p = 8;
  struct Row {
    const char* name;
    double rounds, messages, bytes;
  };
  for (const Row& row :
       {Row{"mesh one-shot", 1, 2 * (p - 1), (p - 1) * n},
        Row{"mesh two-shot", 2, 4 * (p - 1), 2 * n * (p - 1) / p},
        Row{"mesh star", 2, 2 * (p - 1), (p - 1) * n},
        Row{"ring", 2 * (p - 1), 4 * (p - 1), 2 * n * (p - 1) / p},
        Row{"rhd", 6, 12, 2 * n * (p - 1) / p}, Row{"nhr", 6, 12, 2 * n * (p - 1) / p}}) {
    const auto priced = [&](double Fabric::*price) {
      return cost(C::all_reduce, row.name, on(p, only(price)), n);
    };
    EXPECT_EQ(priced(&Fabric::round).waiting, row.rounds) << row.name;
    EXPECT_EQ(priced(&Fabric::message).moving, row.messages) << row.name;
    EXPECT_EQ(priced(&Fabric::byte_sent).moving, row.bytes) << row.name;
    EXPECT_EQ(priced(&Fabric::byte_received).moving, row.bytes) << row.name;
    EXPECT_GT(priced(&Fabric::byte_local).computing, 0) << row.name;
  }
}

TEST(Cost, ChargesAMulticastOnce) {
  EXPECT_EQ(cost(C::broadcast, "mesh", on(8, only(&Fabric::byte_sent, false)), 100).moving, 700);
  EXPECT_EQ(cost(C::broadcast, "mesh", on(8, only(&Fabric::byte_sent, true)), 100).moving, 100);
}

TEST(Cost, OfALoneRankIsItsCopy) {
  const Cost alone = cost(C::all_reduce, "mesh one-shot", Topology::one_host(1), 1024);
  EXPECT_GT(alone.computing, 0);
  EXPECT_EQ(alone.total(), alone.computing);
}

TEST(Cost, PaysForEachPassButFillsAPipelineOnce) {
  const Topology topology = on(8, only(&Fabric::round));
  const std::size_t chunk = chunk_bytes(C::all_reduce, Topology::one_host(8));
  EXPECT_EQ(cost(C::all_reduce, "ring", topology, 8 * chunk).passes, 1);
  EXPECT_EQ(cost(C::all_reduce, "ring", topology, 8 * chunk + 8).passes, 2);
  EXPECT_EQ(cost(C::all_reduce, "ring", topology, 80 * chunk).total(), 10 * 14);
  // The first chunk makes 7 hops. A rank has two rounds for each other, and 15 are under way.
  EXPECT_DOUBLE_EQ(
      cost(C::broadcast, "ring", topology, 16 * chunk_bytes(C::broadcast, topology)).total(),
      7 + 2);
}

TEST(Chunks, AndTheStreamingThresholdFollowTheCaches) {
  constexpr std::size_t kib = 1 << 10;
  constexpr std::size_t mib = 1 << 20;
  struct Row {
    Caches caches;
    std::size_t chunk, rooted_chunk, streamed;
  };
  for (const Row& row : {Row{{512 * kib, 16 * mib}, 64 * kib, 16 * kib, 8 * mib},
                         Row{{mib, 4 * mib}, 128 * kib, 32 * kib, 2 * mib},
                         Row{{1280 * kib, mib}, 128 * kib, 32 * kib, mib},
                         Row{{2 * mib, 130 * mib}, 256 * kib, 64 * kib, 32 * mib},
                         Row{{}, 64 * kib, 16 * kib, 8 * mib}}) {
    Topology topology = Topology::one_host(2);
    topology.caches = row.caches;
    EXPECT_EQ(chunk_bytes(C::all_reduce, topology), row.chunk);
    EXPECT_EQ(chunk_bytes(C::broadcast, topology), row.rooted_chunk);
    EXPECT_EQ(streamed_bytes(row.caches), row.streamed);
  }
}

TEST(Cost, IsFiniteAndGrowsWithSizeAndWithSharedCores) {
  for (const Algorithm* algorithm : every_algorithm()) {
    for (const int ranks : {2, 5, 16}) {
      const Topology alone = Topology::one_host(ranks);
      const Topology shared = Topology::one_host(ranks, 4);
      const Profile profiles[] = {profile_of(*algorithm, alone, alone.domains()),
                                  profile_of(*algorithm, shared, shared.domains())};
      double before = 0;
      for (int each = 0; each < size_class_count; ++each) {
        const auto total = [&](const Topology& topology) {
          const Profile& profile = profiles[&topology == &shared ? 1 : 0];
          return cost_of(algorithm->collective, profile, topology, class_bytes(each)).total();
        };
        ASSERT_TRUE(std::isfinite(total(alone)) && total(alone) > before &&
                    total(shared) > total(alone))
            << label(*algorithm, ranks) << ", size class " << each;
        before = total(alone);
      }
    }
  }
}

TEST(Cost, OfTheSampledRanksIsCloseToThatOfAllRanks) {
  const Fabric fabrics[] = {{1e-7, 1e-8, 3e-11, 4e-11, 1e-11, true},
                            {1e-5, 1e-6, 1e-9, 1e-9, 1e-11, false}};
  for (const Algorithm* algorithm : every_algorithm()) {
    for (const int ranks : {2, 7, 9, 12, 16, 17, 23, 31, 33, 40}) {
      const Domains domains(ranks);
      for (const Fabric& fabric : fabrics) {
        const Topology topology = on(ranks, fabric);
        const Profile sampled = profile_of(*algorithm, topology, domains);
        const Profile all = profile_of(*algorithm, topology, domains, 0, Sampling::all_ranks);
        for (const std::size_t bytes : {8, 1 << 24}) {
          const auto total = [&](const Profile& profile) {
            return cost_of(algorithm->collective, profile, topology, bytes).total();
          };
          EXPECT_GT(total(sampled) / total(all), 0.85) << label(*algorithm, ranks) << ", " << bytes;
        }
      }
    }
  }
}

TEST(Selector, SizeClassesRunFromOnePowerOfTwoToTheNext) {
  EXPECT_EQ(class_bytes(size_class(0)), 0);
  for (int power = 0; power < 64; ++power) {
    const std::size_t low = std::size_t{1} << power;
    EXPECT_EQ(class_bytes(size_class(low)), low);
    EXPECT_EQ(class_bytes(size_class(low + (low - 1))), low);
  }
  EXPECT_EQ(size_class(~std::size_t{0}), size_class_count - 1);
}

TEST(Selector, TakesOneShotWhenSmallAndTwoShotWhenLarge) {
  for (const int ranks : {4, 8, 16}) {
    const Topology topology = Topology::one_host(ranks);
    EXPECT_EQ(algorithm_for(C::all_reduce, topology, 8, true).name(), "mesh one-shot");
    EXPECT_EQ(algorithm_for(C::all_reduce, topology, 1 << 26, true).name(), "mesh two-shot");
  }
}

TEST(Selector, SendsNoMessageForEachPairAmongManyRanksOnFewCores) {
  EXPECT_EQ(algorithm_for(C::all_reduce, Topology::one_host(80, 40), 64, true).name(), "mesh star");
  Topology crowded = Topology::one_host(80, 40);
  crowded.caches = {.own = 512 << 10, .last = (32 << 20) / 80};
  EXPECT_EQ(algorithm_for(C::all_reduce, crowded, 1 << 20, true).name(), "hierarchical leaders");
  EXPECT_EQ(algorithm_for(C::all_reduce, Topology::one_host(8, 4), 64, true).name(),
            "mesh one-shot");
}

TEST(Selector, BroadcastsByOneWriteWhereRanksShareCores) {
  const Topology topology = Topology::one_host(8, 4);
  for (int each = 0; each < 32; ++each) {
    const std::vector<Candidate> candidates =
        candidates_for(C::broadcast, topology, each, true, {});
    EXPECT_EQ(candidates[best_of(candidates)].algorithm->name(), "mesh") << each;
  }
}

TEST(Selector, FollowsWhatTheFabricChargesFor) {
  EXPECT_EQ(algorithm_for(C::all_reduce, on(24, only(&Fabric::round)), 1024).name(),
            "mesh one-shot");
  EXPECT_NE(algorithm_for(C::all_reduce, on(24, only(&Fabric::byte_sent)), 1024).name(),
            "mesh one-shot");
  EXPECT_EQ(algorithm_for(C::barrier, on(24, only(&Fabric::message)), 0).name(), "nhr");
  // Off a power of two, RHD's folding costs it rounds and bytes that NHR does not spend.
  const Fabric network{1e-6, 5e-6, 1e-9, 1e-9, 1e-11, false};
  EXPECT_EQ(algorithm_for(C::all_reduce, on(24, network), 1 << 18).name(), "nhr");
  EXPECT_EQ(algorithm_for(C::broadcast, on(8, only(&Fabric::byte_sent)), 1 << 28).name(), "ring");
}

TEST(Selector, TakesFewRoundsAndMessagesForThousandsOfRanks) {
  EXPECT_EQ(algorithm_for(C::all_reduce, Topology::one_host(4096), 1024).name(),
            "hierarchical tree");
}

TEST(Selector, ChoosesTheQuickestThatIsAllowed) {
  for_all_calls([](Collective collective, const Topology& topology, std::size_t bytes) {
    for (const bool floats : {false, true}) {
      const auto candidates = candidates_for(collective, topology, size_class(bytes), floats, {});
      const Candidate& best = candidates[best_of(candidates)];
      EXPECT_EQ(best.excluded, "");
      for (std::size_t index = 0; index < candidates.size(); ++index) {
        const Candidate& each = candidates[index];
        EXPECT_EQ(each.algorithm, &algorithms_for(collective)[index]);
        EXPECT_TRUE(each.algorithm->serves(topology.ranks));
        const Scope scope = each.algorithm->scope;
        EXPECT_EQ(each.applies,
                  scope == Scope::any || (scope == Scope::one_deep_host && topology.ranks > 16));
        if (!each.applies) {
          EXPECT_EQ(each.excluded, scope == Scope::several_hosts ? "needs several hosts"
                                                                 : "needs a host with levels");
          continue;
        }
        const bool reorders = floats && reduces(collective) && !each.algorithm->keeps_rank_order();
        EXPECT_EQ(each.excluded.empty(), !reorders);
        EXPECT_TRUE(reorders || best.cost.total() < each.cost.total() + 1e-9);
      }
    }
  });
}

TEST(Selector, ReducesFloatsByMeshEvenWhenItIsSlower) {
  const Topology topology = on(16, only(&Fabric::message));
  for (const Collective collective : {C::all_reduce, C::reduce, C::reduce_scatter}) {
    EXPECT_NE(algorithm_for(collective, topology, 1024, /*floats=*/false).family, Family::mesh);
    EXPECT_EQ(algorithm_for(collective, topology, 1024, /*floats=*/true).family, Family::mesh);
  }
  EXPECT_NE(algorithm_for(C::all_gather, topology, 1024, /*floats=*/true).family, Family::mesh);
}

TEST(Selector, ObeysForcingWhereItAppliesUnlessReproducibleFloatsForbidIt) {
  for_all_calls([](Collective collective, const Topology& topology, std::size_t bytes) {
    const auto all = algorithms_for(collective);
    for (const Family family :
         {Family::mesh, Family::ring, Family::rhd, Family::nhr, Family::hierarchical}) {
      const bool exists = std::any_of(all.begin(), all.end(), [&](const Algorithm& each) {
        return each.family == family && each.serves(topology.ranks) &&
               (each.scope == Scope::any ||
                (each.scope == Scope::one_deep_host && topology.ranks > 16));
      });
      for (const auto& [floats, reproducible] :
           {std::pair(false, false), {false, true}, {true, false}, {true, true}}) {
        const Algorithm& got =
            algorithm_for(collective, topology, bytes, floats, {family, reproducible});
        if (!exists) {
          EXPECT_EQ(&got, &algorithm_for(collective, topology, bytes, floats));
        } else {
          const bool forbidden = floats && reproducible && reduces(collective);
          EXPECT_TRUE(forbidden ? got.keeps_rank_order() : got.family == family) << got.name();
        }
      }
    }
  });
}

TEST(Selector, BreaksTiesByPosition) {
  const auto taking = [](double seconds) {
    Candidate candidate{};
    candidate.cost.waiting = seconds;
    return candidate;
  };
  EXPECT_EQ(best_of({taking(9e-9), taking(5.6e-9), taking(5.5e-9)}), 1);
}

}  // namespace
}  // namespace shoal::detail::test
