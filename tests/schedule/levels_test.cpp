// Schedules and choices for hosts with sockets, NUMA nodes and cache domains. Their speed cannot be
// timed on a small machine, so these count messages and bytes.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <set>

#include "base/partials.hpp"
#include "jobs.hpp"
#include "plan_verifier.hpp"
#include "select/selector.hpp"

namespace shoal::detail::test {
namespace {

using C = Collective;
using Locations = std::vector<Location>;
constexpr std::size_t large_bytes = std::size_t{64} << 20;

// One rank for each core, in blocks.
Locations on_cores(const std::string& description) {
  const Machine machine = Machine::synthetic(description);
  Locations locations;
  for (int core = 0; core < machine.cores(); ++core) {
    locations.push_back(machine.binding_of_core(core).location);
  }
  return locations;
}

Locations round_robin(const Locations& blocks) {
  const std::size_t sockets = blocks.back().socket + 1;
  Locations locations;
  for (std::size_t rank = 0; rank < blocks.size(); ++rank) {
    locations.push_back(blocks[rank % sockets * (blocks.size() / sockets) + rank / sockets]);
  }
  return locations;
}

// Runs of neighbouring cores from anywhere in the machine, so that the domains are uneven.
Locations in_random_runs(const Locations& cores, std::size_t ranks, std::mt19937& random) {
  Locations locations;
  while (locations.size() < ranks) {
    std::size_t core = random() % cores.size();
    for (std::size_t left = 1 + random() % 6; left > 0; --left) {
      locations.push_back(cores[core++ % cores.size()]);
    }
  }
  locations.resize(ranks);
  return locations;
}

Topology topology_of(const Locations& locations, std::vector<int> hosts = {}) {
  Topology topology = Topology::one_host(static_cast<int>(locations.size()));
  topology.set_locations(locations);
  topology.hosts = std::move(hosts);
  if (topology.spans_hosts()) topology.networks.push_back(Network::tcp());
  return topology;
}

Schedules schedules_on(const Algorithm& algorithm, const Topology& topology, int root, int width) {
  const Domains domains = topology.domains();
  Schedules schedules;
  for (int rank = 0; rank < topology.ranks; ++rank) {
    schedules.push_back(
        algorithm.build({rank, topology.ranks, root, topology.hosts, &domains, width}));
  }
  return schedules;
}

void prove(const Algorithm& algorithm, const Topology& topology, int root, int width) {
  SCOPED_TRACE(label(algorithm, topology.ranks, root) + ", width " + std::to_string(width));
  const Schedules schedules = schedules_on(algorithm, topology, root, width);
  std::vector<Plan> plans;
  for (const Schedule& schedule : schedules) {
    const RankInfo info{static_cast<int>(plans.size()), topology.ranks, root, topology.hosts};
    plans.emplace_back(schedule, info, 0, 4096, /*partial_width=*/2);
    ASSERT_EQ(schedule.rounds, schedules[0].rounds);
    std::vector<int> sent(schedule.rounds);
    for (const Step& step : schedule.steps) {
      if (step.sends()) sent[step.round] += step.slices.count;
      const bool hands_on = algorithm.keeps_rank_order() && step.destinations.front().partial;
      ASSERT_TRUE(partials_are_exact(width) || !hands_on);
    }
    // The staging ring holds a round of the algorithms that have a slice for each rank.
    ASSERT_LE(std::ranges::max(sent) * chunk_bytes(algorithm.collective, topology, schedule.slices),
              std::bit_ceil(topology.ranks * chunk_bytes(C::all_reduce, topology)));
  }
  // This proves the steps, their rank order where that is claimed, and the flags of their plans.
  const auto violation = verify_plans(expected_of(algorithm, root), plans, topology.hosts);
  ASSERT_FALSE(violation) << violation->message;
}

std::vector<Locations> small_placements() {
  const Locations cores = on_cores("package:2 numa:2 l3:2 core:2");
  std::vector<Locations> all{cores, round_robin(cores), on_cores("package:3 l3:1 core:3"),
                             on_cores("package:1 l3:17 core:2"), on_cores("package:2 core:17")};
  for (const int first : {1, 2, 5}) all.emplace_back(cores.begin() + first, cores.end());
  all.push_back(Locations(all[2].begin() + 1, all[2].end()));
  std::mt19937 random(1);
  for (int draw = 0; draw < 24; ++draw) {
    all.push_back(in_random_runs(draw % 2 == 0 ? cores : all[2], 2 + draw % 20, random));
    // Some ranks are pinned only within a socket, and some not at all.
    if (draw % 3 == 0) all.back()[random() % all.back().size()] = {.socket = 1};
    if (draw % 5 == 0) all.back()[random() % all.back().size()] = {};
  }
  return all;
}

TEST(Levels, SchedulesAreProvedOnUnevenAndInterleavedDomains) {
  std::mt19937 random(2);
  for (const Locations& locations : small_placements()) {
    const Topology topology = topology_of(locations);
    for (const Algorithm& algorithm : all_algorithms()) {
      if (!algorithm.needs_one_host()) continue;
      for (int width = 0; width <= (algorithm.order == Order::handed_on ? 2 : 0); ++width) {
        prove(algorithm, topology, static_cast<int>(random() % topology.ranks), width);
      }
    }
  }
}

TEST(Levels, SchedulesAreProvedBetweenHostsThatHaveLevels) {
  std::mt19937 random(3);
  const Locations cores = on_cores("package:2 numa:1 l3:2 core:2");
  for (int draw = 0; draw < 12; ++draw) {
    std::vector<int> hosts{0, 1, draw % 3};
    while (std::ssize(hosts) < 6 + draw) hosts.push_back(static_cast<int>(random() % 2));
    const Topology topology = topology_of(in_random_runs(cores, hosts.size(), random), hosts);
    for (const Algorithm* algorithm : every_algorithm(/*needing_hosts=*/true)) {
      prove(*algorithm, topology, static_cast<int>(random() % topology.ranks), 0);
    }
  }
}

TEST(Levels, AreThoseThatDivideTheRanks) {
  const auto levels_of = [](const Locations& locations) {
    const Domains domains = topology_of(locations).domains();
    std::string text;
    for (int tier = 1; tier <= domains.last_tier(); ++tier) {
      if (!domains.is_physical(tier)) continue;
      text += std::to_string(domains.count(tier)) + " " +
              std::string(to_string(domains.level(tier))) + ";";
    }
    return text;
  };
  EXPECT_EQ(levels_of(on_cores("package:2 numa:2 l3:4 core:8 pu:2")),
            "2 socket;4 NUMA node;16 cache domain;");
  // A cache that spans a socket's nodes divides nothing further.
  EXPECT_EQ(levels_of(on_cores("package:2 l3:1 numa:2 core:4")), "2 socket;4 NUMA node;");
  EXPECT_EQ(levels_of(on_cores("package:1 l3:1 core:64")), "");
  EXPECT_EQ(levels_of(Locations(8)), "");
  EXPECT_EQ(levels_of({{0, 0, 0}, {0, 0, 0}, {}, {}}), "2 socket;");
}

TEST(Caches, AreSharedAmongTheRanksThatMayRunBehindThem) {
  const Machine machine = Machine::synthetic("l3:2(size=33554432) l2:4(size=1048576) core:1 pu:2");
  std::vector bindings{machine.binding_of_core(0), machine.binding_of_core(4)};
  EXPECT_EQ(caches_of(bindings).own, 1 << 20);
  EXPECT_EQ(caches_of(bindings).last, 32 << 20);
  bindings.insert(bindings.end(), 3, machine.binding_of_core(5));
  EXPECT_EQ(caches_of(bindings).last, 8 << 20);
  Binding unpinned = bindings[0];
  unpinned.cache_count = 2;
  EXPECT_EQ(caches_of(std::vector(1, unpinned)).last, 32 << 20);
  EXPECT_EQ(caches_of(std::vector(4, unpinned)).last, 16 << 20);
  bindings.emplace_back();
  EXPECT_EQ(caches_of(bindings).last, 0);
}

struct Counts {
  std::string algorithm;
  int messages = 0;
  int messages_between_sockets = 0;
  double between_sockets = 0;  // In units of the call's data.
};

// One pass of what the selector chooses by default. A multicast counts once for each reader.
Counts count_default(Collective collective, const Locations& locations, std::size_t bytes,
                     DataType type, Reduce op = Reduce::sum, int root = 0) {
  const Topology topology = topology_of(locations);
  const int width = reduces(collective) ? partial_width(type, op) : 0;
  const auto candidates = candidates_for(collective, topology, size_class(bytes),
                                         needs_order(type, op), {}, width, Pricing::allowed);
  const Algorithm& algorithm = *candidates[best_of(candidates)].algorithm;
  EXPECT_TRUE(algorithm.keeps_rank_order() || !needs_order(type, op) || !reduces(collective));
  Counts counts{algorithm.name()};
  const Schedules schedules = schedules_on(algorithm, topology, root, width);
  for (int rank = 0; rank < topology.ranks; ++rank) {
    for (const Step& step : schedules[rank].steps) {
      for (const StepOperand& to : step.destinations) {
        if (!to.is_peer()) continue;
        ++counts.messages;
        if (locations[to.peer].socket == locations[rank].socket) continue;
        ++counts.messages_between_sockets;
        const double widened = step.sources.front().partial ? std::max(width, 1) : 1;
        counts.between_sockets += widened * step.slices.count / schedules[rank].data_slices();
      }
    }
  }
  return counts;
}

int sockets_in(const Locations& locations) {
  std::set<int> sockets;
  for (const Location& each : locations) sockets.insert(each.socket);
  return static_cast<int>(sockets.size());
}

// Calls `check(locations)` for machines of up to two sockets of 128 cores.
template <class Check>
void for_all_servers(Check check) {
  std::mt19937 random(4);
  for (const char* machine : {"package:2 numa:4 l3:4 core:8", "package:2 numa:1 l3:1 core:56",
                              "package:2 numa:1 l3:4 core:4", "package:2 l3:1 numa:3 core:10",
                              "package:4 numa:1 l3:1 core:12"}) {
    const Locations blocks = on_cores(machine);
    for (const auto& [name, locations] :
         {std::pair("blocks", blocks),
          {"round robin", round_robin(blocks)},
          {"uneven blocks", Locations(blocks.begin() + 5, blocks.end())},
          {"random runs", in_random_runs(blocks, 40, random)}}) {
      SCOPED_TRACE(std::string(machine) + ", " + name);
      check(locations);
    }
  }
}

constexpr DataType types[] = {DataType::float32, DataType::bfloat16, DataType::int32};

TEST(ManyCores, ASmallCallSendsTwoMessagesForEachRankAndEachFurtherSocket) {
  for_all_servers([](const Locations& locations) {
    std::vector all{count_default(C::barrier, locations, 0, DataType::uint8)};
    for (const DataType type : types) {
      for (const std::size_t bytes : {8, 64}) {
        all.push_back(count_default(C::all_reduce, locations, bytes, type));
      }
    }
    for (const Counts& counts : all) {
      EXPECT_LE(counts.messages, 2 * std::ssize(locations)) << counts.algorithm;
      EXPECT_EQ(counts.messages_between_sockets, 2 * (sockets_in(locations) - 1))
          << counts.algorithm;
    }
  });
}

TEST(ManyCores, ASmallCallAmongUnpinnedRanksSendsTwoMessagesForEach) {
  for (const int ranks : {32, 64, 100, 128, 256}) {
    const Locations nowhere(ranks);
    EXPECT_EQ(count_default(C::barrier, nowhere, 0, DataType::uint8).messages, 2 * (ranks - 1));
    for (const DataType type : types) {
      EXPECT_EQ(count_default(C::all_reduce, nowhere, 8, type).messages, 2 * (ranks - 1));
    }
  }
}

// The least that crosses to reduce in rank order, by the socket in which the sum ends. The running
// sum lies in one socket at a time. Either the next input crosses to it, or it crosses, `width`
// wide.
std::map<int, double> least_to_fold(const Locations& locations, double width) {
  std::map<int, double> least;
  for (const Location& each : locations) least[each.socket] = 0;
  for (const Location& next : locations) {
    const std::map<int, double> before = least;
    for (auto& [socket, amount] : least) {
      for (const auto& [from, so_far] : before) amount = std::min(amount, so_far + width);
      amount += socket == next.socket ? 0 : 1;
    }
  }
  return least;
}

// The result must then enter each other socket.
double least_for_all_reduce(const Locations& locations, DataType type) {
  const double others = sockets_in(locations) - 1;
  if (!is_float(type)) return 2 * others;
  double least = static_cast<double>(locations.size());
  for (const auto& [socket, amount] : least_to_fold(locations, size_of(type) == 2 ? 2 : 1)) {
    least = std::min(least, amount);
  }
  return least + others;
}

TEST(ManyCores, TheLeastIsKnownForBlocksAndForRoundRobin) {
  const Locations blocks = on_cores("package:2 core:128");
  EXPECT_EQ(least_for_all_reduce(blocks, DataType::float32), 2);
  EXPECT_EQ(least_for_all_reduce(blocks, DataType::bfloat16), 3);
  EXPECT_EQ(least_for_all_reduce(round_robin(blocks), DataType::float32), 129);
  EXPECT_EQ(least_for_all_reduce(round_robin(blocks), DataType::bfloat16), 129);
  EXPECT_EQ(least_for_all_reduce(round_robin(blocks), DataType::int32), 2);
}

void expect_least(const Counts& counts, double least) {
  EXPECT_GE(counts.between_sockets, 0.999 * least) << counts.algorithm;
  EXPECT_LE(counts.between_sockets, 1.1 * least) << counts.algorithm;
}

TEST(ManyCores, ALargeCallMovesTheLeastBetweenSockets) {
  const auto check = [](const Locations& locations) {
    const int others = sockets_in(locations) - 1;
    const int last = static_cast<int>(locations.size()) - 1;
    for (const DataType type : types) {
      expect_least(count_default(C::all_reduce, locations, large_bytes, type),
                   least_for_all_reduce(locations, type));
    }
    expect_least(count_default(C::all_reduce, locations, 1 << 20, DataType::float32, Reduce::max),
                 2 * others);
    expect_least(count_default(C::all_gather, locations, large_bytes, DataType::float32), others);
    expect_least(count_default(C::broadcast, locations, large_bytes, DataType::float32, {}, last),
                 others);
  };
  for_all_servers(check);
  for (const char* machine : {"package:2 core:2", "package:2 l3:2 core:3"}) {
    check(on_cores(machine));
    check(round_robin(on_cores(machine)));
  }
}

TEST(ManyCores, ALargeReduceOrReduceScatterDoesToo) {
  const Locations blocks = on_cores("package:2 numa:2 l3:4 core:8");
  // The sum ends in the second socket. All of it returns to rank 0, or half to the first's ranks.
  expect_least(count_default(C::reduce, blocks, large_bytes, DataType::float32), 2);
  expect_least(count_default(C::reduce_scatter, blocks, large_bytes, DataType::float32), 1.5);
  expect_least(count_default(C::reduce_scatter, blocks, large_bytes, DataType::bfloat16), 2.5);
  for (const Collective collective : {C::reduce, C::reduce_scatter}) {
    expect_least(count_default(collective, round_robin(blocks), large_bytes, DataType::int32), 1);
  }
}

TEST(ManyCores, ForcingTheHierarchyKeepsRankOrder) {
  const Topology topology = topology_of(on_cores("package:1 l3:2 core:2"));
  for (const bool reproducible : {false, true}) {
    for (const Collective collective : {C::all_reduce, C::reduce, C::reduce_scatter}) {
      const auto all = candidates_for(collective, topology, 20, /*needs_order=*/true,
                                      {Family::hierarchical, reproducible});
      EXPECT_EQ(all[best_of(all)].algorithm->family, Family::hierarchical);
      EXPECT_TRUE(all[best_of(all)].algorithm->keeps_rank_order());
    }
  }
}

TEST(LevelCost, ChargesEachReaderOfAMulticastToTheLinkThatItCrosses) {
  Topology topology = topology_of(on_cores("package:2 l3:2 core:2"));
  const auto seconds = [&](const char* name, Level level) {
    topology.fabric = {};
    topology.fabric.multicast = true;
    topology.fabric.links.at(static_cast<int>(level)).shared_byte = 1;
    const Algorithm& algorithm = find_algorithm(C::broadcast, name);
    return cost_of(C::broadcast, profile_of(algorithm, topology, topology.domains()), topology, 64)
        .total();
  };
  // The readers' bytes, over the level's links.
  EXPECT_DOUBLE_EQ(seconds("mesh", Level::socket), 4 * 64 / 2.0);
  EXPECT_DOUBLE_EQ(seconds("hierarchical tree", Level::socket), 1 * 64 / 2.0);
  EXPECT_DOUBLE_EQ(seconds("mesh", Level::cache), 2 * 64 / 4.0);
}

}  // namespace
}  // namespace shoal::detail::test
