// Schedules, costs and choices for ranks in several hosts.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "jobs.hpp"
#include "select/selector.hpp"

namespace shoal::detail::test {
namespace {

using C = Collective;
using Placement = std::vector<int>;  // Each rank's host.

constexpr double gbit = 1e9 / 8;
constexpr double headers = 1.045;
constexpr std::size_t large = std::size_t{256} << 20;

int ranks_in(const Placement& hosts) { return static_cast<int>(hosts.size()); }
int hosts_in(const Placement& hosts) { return *std::max_element(hosts.begin(), hosts.end()) + 1; }

Placement blocks(const std::vector<int>& sizes) {
  Placement hosts;
  for (int host = 0; host < std::ssize(sizes); ++host) hosts.insert(hosts.end(), sizes[host], host);
  return hosts;
}

Placement equal(int hosts, int each) { return blocks(std::vector(hosts, each)); }

Placement shuffled(Placement hosts, std::mt19937& random) {
  std::shuffle(hosts.begin(), hosts.end(), random);
  std::map<int, int> numbers;
  for (int& host : hosts) host = numbers.emplace(host, numbers.size()).first->second;
  return hosts;
}

// Every placement of up to five ranks, and regular and irregular ones of up to forty.
std::vector<Placement> placements() {
  std::vector<Placement> all{{0}};
  for (std::size_t next = 0; all[next].size() < 5; ++next) {
    for (int host = 0; host <= hosts_in(all[next]); ++host) {
      all.push_back(Placement(all[next]));
      all.back().push_back(host);
    }
  }
  std::erase_if(all, [](const Placement& hosts) { return hosts_in(hosts) == 1; });
  for (const auto& [hosts, each] : {std::pair(2, 4), {3, 2}, {4, 2}, {6, 3}, {7, 1}, {8, 2}}) {
    all.push_back(equal(hosts, each));
  }
  std::mt19937 random(5);
  for (int draw = 0; draw < 16; ++draw) {
    std::vector<int> sizes(2 + draw % 7);
    for (int& size : sizes) size = 1 + draw % 3 + static_cast<int>(random() % 3);
    all.push_back(shuffled(blocks(sizes), random));
  }
  all.push_back(shuffled(blocks({2, 9, 3}), random));
  return all;
}

Schedules schedules_on(Schedule (*build)(RankInfo), const Placement& hosts, int root = 0) {
  Schedules schedules(hosts.size());
  for (int rank = 0; rank < ranks_in(hosts); ++rank) {
    schedules[rank] = build({rank, ranks_in(hosts), root, hosts});
  }
  return schedules;
}

// Calls `check(algorithm, hosts, root, schedules)` for each lane.
template <class Check>
void for_all_jobs(Check check) {
  for (const Placement& hosts : placements()) {
    const int ranks = ranks_in(hosts);
    SCOPED_TRACE("hosts " + testing::PrintToString(hosts));
    for (const Algorithm* algorithm : every_algorithm(/*needing_hosts=*/true)) {
      const int step = !has_root(algorithm->collective) ? ranks : ranks <= 5 ? 1 : ranks / 3;
      for (int root = 0; root < ranks; root += step) {
        SCOPED_TRACE(label(*algorithm, ranks, root));
        for (const auto build : {algorithm->build, algorithm->build_second}) {
          if (build != nullptr) check(*algorithm, hosts, root, schedules_on(build, hosts, root));
        }
      }
    }
  }
}

// In units of the whole data.
struct Crossing {
  double total = 0;
  double busiest = 0;
};

Crossing crossing_of(const Schedules& schedules, const Placement& hosts) {
  std::vector<int> out(hosts_in(hosts));
  std::vector<int> in(hosts_in(hosts));
  double total = 0;
  for (int rank = 0; rank < ranks_in(hosts); ++rank) {
    for (const Step& step : schedules[rank].steps) {
      for (const StepOperand& to : step.destinations) {
        if (!to.is_peer() || hosts[to.peer] == hosts[rank]) continue;
        out[hosts[rank]] += step.slices.count;
        in[hosts[to.peer]] += step.slices.count;
        total += step.slices.count;
      }
    }
  }
  const double busiest =
      std::max(*std::max_element(out.begin(), out.end()), *std::max_element(in.begin(), in.end()));
  return {total / schedules[0].slices, busiest / schedules[0].slices};
}

// Each byte must reach, or be heard from, every other host. An all-reduce needs both.
double least_crossing(Collective collective, const Placement& hosts) {
  return (collective == C::all_reduce ? 2 : 1) * (hosts_in(hosts) - 1);
}

TEST(Hierarchy, IsProvedAndGivesTheRightNumbersOnAnyPlacement) {
  std::mt19937 random(2);
  for_all_jobs([&](const Algorithm& algorithm, const Placement&, int root, const Schedules& proof) {
    const auto violation = verify(expected_of(algorithm, root), proof);
    ASSERT_FALSE(violation) << violation->message;
    EXPECT_EQ(run_on_numbers(expected_of(algorithm, root), proof, random), "");
  });
}

TEST(Hierarchy, KeepsToTheEnginesLimitsAndHasNoEmptyRound) {
  for_all_jobs(
      [](const Algorithm& algorithm, const Placement& hosts, int root, const Schedules& proof) {
        EXPECT_EQ(proof[0].slices, algorithm.build({0, ranks_in(hosts), root, hosts}).slices);
        std::set<int> used_rounds;
        for (const Schedule& schedule : proof) {
          std::set<std::pair<int, int>> messages;
          std::vector<int> slices(schedule.rounds);
          for (const Step& step : schedule.steps) {
            if (!step.sends()) continue;
            used_rounds.insert(step.round);
            ASSERT_LE(slices[step.round] += step.slices.count, ranks_in(hosts));
            for (const StepOperand& to : step.destinations) {
              ASSERT_TRUE(messages.emplace(step.round, to.peer).second);
            }
          }
        }
        EXPECT_EQ(std::ssize(used_rounds), proof[0].rounds);
      });
}

TEST(Hierarchy, SendsTheFewestBytesBetweenHosts) {
  for_all_jobs([](const Algorithm& algorithm, const Placement& hosts, int, const Schedules& proof) {
    if (algorithm.collective == C::barrier) return;
    // One-shot saves a round at the price of bytes, and RHD's folding sends some parts twice.
    const auto count = static_cast<unsigned>(hosts_in(hosts));
    const bool spends_more = (algorithm.variant == "one-shot" && count > 2) ||
                             (algorithm.variant == "rhd" && has_parts(algorithm.collective) &&
                              !std::has_single_bit(count));
    const double excess =
        crossing_of(proof, hosts).total - least_crossing(algorithm.collective, hosts);
    EXPECT_TRUE(spends_more ? excess > 0 : excess == 0) << excess;
  });
}

TEST(Hierarchy, AddsToTheInnerScheduleOnlyTheRoundsThatItNeeds) {
  const auto rounds = [](Collective collective, const Placement& hosts) {
    return schedules_on(find_algorithm(collective, "hierarchical ring").build, hosts)[0].rounds;
  };
  EXPECT_EQ(rounds(C::all_reduce, equal(5, 1)), 8);
  EXPECT_EQ(rounds(C::all_reduce, equal(5, 3)), 10);
  for (const Collective collective : {C::all_gather, C::reduce_scatter}) {
    EXPECT_EQ(rounds(collective, equal(5, 1)), 4);
    EXPECT_EQ(rounds(collective, equal(5, 3)), 5);
    EXPECT_EQ(rounds(collective, blocks({3, 3, 4, 3, 3})), 6);
  }
}

TEST(Hierarchy, ListsThatAreWrongAreCaught) {
  const Algorithm& algorithm = find_algorithm(C::reduce_scatter, "hierarchical ring");
  const auto fault_with = [&](const Slices& slices) {
    Schedules proof = schedules_on(algorithm.build, blocks({2, 3}));
    proof[1].steps[0].slices = slices;
    const auto violation = verify(expected_of(algorithm), proof);
    return violation ? std::optional(violation->defect) : std::nullopt;
  };
  EXPECT_EQ(fault_with(Slices::of({0, 2, 4})), std::nullopt);
  EXPECT_EQ(fault_with(Slices::of({0, 4, 2})), Defect::wrong_slices);
  EXPECT_EQ(fault_with(Slices::of({0, 2, 5})), Defect::malformed);
  EXPECT_EQ(fault_with({0, 3, 1, {0, 2}}), Defect::malformed);
}

Topology on(const Placement& hosts, const std::vector<double>& rates = {gbit}) {
  Topology topology = Topology::one_host(ranks_in(hosts));
  topology.hosts = hosts;
  for (const double rate : rates) topology.networks.push_back(Network::tcp(rate));
  return topology;
}

Cost cost(const Algorithm& algorithm, const Topology& topology, std::size_t bytes) {
  return cost_of(algorithm.collective, profile_of(algorithm, topology, topology.domains()),
                 topology, bytes);
}

Candidate choice(Collective collective, const Topology& topology, std::size_t bytes,
                 const Preference& preference = {}) {
  const auto candidates =
      candidates_for(collective, topology, size_class(bytes), /*needs_order=*/true, preference);
  return candidates[best_of(candidates)];
}

TEST(NetworkCost, OfALargeCallIsTheTimeOfTheBusiestLink) {
  std::mt19937 random(3);
  for (const Placement& hosts :
       {equal(3, 1), equal(2, 2), equal(4, 3), equal(2, 40), shuffled(blocks({1, 4, 2}), random)}) {
    for (const bool needing_hosts : {false, true}) {
      for (const Algorithm* algorithm : every_algorithm(needing_hosts)) {
        if (algorithm->collective == C::barrier || algorithm->build_second != nullptr) continue;
        if (algorithm->needs_one_host()) continue;
        SCOPED_TRACE(label(*algorithm, ranks_in(hosts)));
        const double bytes = crossing_of(schedules_on(algorithm->build, hosts), hosts).busiest *
                             static_cast<double>(large);
        Topology topology = on(hosts);
        topology.networks[0].contention = 0;
        const Cost priced = cost(*algorithm, topology, large);
        // The ranks of a large host are sampled.
        EXPECT_NEAR(priced.link_bytes / bytes, 1, ranks_in(hosts) > 32 ? 0.2 : 1e-9);
        EXPECT_NEAR(priced.total() / (priced.link_bytes * headers / gbit), 1.02, 0.03);
      }
    }
  }
}

TEST(NetworkCost, ChargesForEachDoublingOfTheHostsThatShareALink) {
  for (const int each : {1, 3}) {
    Topology topology = on(equal(9, each));
    topology.networks[0].contention = 0.1;
    const auto seconds = [&](const char* name) {
      return cost(find_algorithm(C::all_reduce, name), topology, large).total();
    };
    // The same bytes, to one host or to eight.
    EXPECT_NEAR(seconds("hierarchical mesh") / seconds("hierarchical ring"), 1.3, 0.01);
  }
}

TEST(NetworkChoice, TakesFewPartnersWhenTheLinkLimitsAndFewRoundsWhenLatencyDoes) {
  EXPECT_EQ(choice(C::all_reduce, on(equal(6, 1)), large).algorithm->family, Family::ring);
  EXPECT_LE(choice(C::all_reduce, on(equal(6, 1)), 4096).rounds, 6);
  EXPECT_LE(choice(C::all_reduce, on(equal(512, 1)), 1 << 20).rounds, 18);
}

TEST(NetworkCost, PaysLatencyByRoundsWithSeveralPassesAtOnce) {
  Topology topology{
      6, 1, Fabric{}, equal(6, 1), {{.round = 1, .message = 0, .byte_handled = 0, .byte = 1e-30}}};
  const std::size_t chunk = chunk_bytes(C::all_reduce, topology);
  const Algorithm& ring = find_algorithm(C::all_reduce, "ring");
  EXPECT_DOUBLE_EQ(cost(ring, topology, 8).total(), 10);
  EXPECT_DOUBLE_EQ(cost(ring, topology, (1 + passes_in_flight) * chunk * 6).total(), 20);
  topology.ranks = 60;
  topology.hosts = equal(60, 1);
  EXPECT_DOUBLE_EQ(cost(find_algorithm(C::broadcast, "ring"), topology, 8).total(), 59);
}

TEST(NetworkCost, IsTheProcessorsWhereTheLinkIsFaster) {
  const Topology topology{
      2, 1, Fabric{}, {0, 1}, {{.round = 0, .message = 0, .byte_handled = 1e-9, .byte = 1e-12}}};
  EXPECT_NEAR(cost(find_algorithm(C::all_reduce, "ring"), topology, large).total(), 2e-9 * large,
              1e-6);
}

TEST(NetworkChoice, SendsTheFewestBytesForLargeCalls) {
  std::mt19937 random(4);
  for (const Placement& hosts : {equal(3, 1), equal(6, 1), equal(2, 2), equal(3, 4), equal(16, 4),
                                 shuffled(equal(4, 2), random)}) {
    for (const Collective collective :
         {C::all_reduce, C::all_gather, C::reduce_scatter, C::broadcast, C::reduce}) {
      const Algorithm& chosen = *choice(collective, on(hosts), large).algorithm;
      EXPECT_EQ(crossing_of(schedules_on(chosen.build, hosts), hosts).total,
                least_crossing(collective, hosts))
          << label(chosen, ranks_in(hosts));
    }
  }
}

TEST(NetworkChoice, UsesTwoNetworksAtTheirSumButNotForSmallCalls) {
  for (const Collective collective : {C::all_gather, C::reduce_scatter, C::all_reduce}) {
    for (const Placement& hosts : {equal(2, 1), equal(4, 1), equal(4, 2)}) {
      const Candidate alone = choice(collective, on(hosts), large);
      EXPECT_NE(alone.algorithm->family, Family::concurrent_mesh_nhr);
      for (const double ratio : {1.0, 3.0, 1.0 / 3}) {
        const Topology two = on(hosts, {gbit, ratio * gbit});
        const Candidate both = choice(collective, two, large);
        EXPECT_EQ(both.algorithm->family, Family::concurrent_mesh_nhr);
        EXPECT_NEAR(alone.cost.total() / both.cost.total() / (1 + ratio), 0.98, 0.03);
        EXPECT_NE(choice(collective, two, 4096).algorithm->family, Family::concurrent_mesh_nhr);
      }
    }
  }
}

TEST(NetworkChoice, ForcingWorksOnlyWhereAnAlgorithmApplies) {
  const auto got = [](const Topology& topology, const Preference& preference) {
    return choice(C::all_reduce, topology, 4096, preference).algorithm;
  };
  const Topology one = on(equal(4, 1));
  const Topology two = on(equal(4, 2), {gbit, gbit});
  EXPECT_EQ(got(two, {Family::concurrent_mesh_nhr})->family, Family::concurrent_mesh_nhr);
  EXPECT_EQ(got(one, {Family::concurrent_mesh_nhr}), got(one, {}));
  EXPECT_EQ(got(one, {Family::hierarchical})->family, Family::hierarchical);
  EXPECT_NE(got(one, {})->family, Family::hierarchical);
  EXPECT_EQ(got(two, {})->family, Family::hierarchical);
  EXPECT_EQ(got(two, {.forced = {}, .reproducible = true})->family, Family::mesh);
  EXPECT_EQ(got(two, {Family::hierarchical, true})->family, Family::mesh);
}

}  // namespace
}  // namespace shoal::detail::test
