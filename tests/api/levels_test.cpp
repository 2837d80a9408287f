// Real ranks on synthetic machines, and the NUMA node of their memory.
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <optional>
#include <sstream>

#include "hosts/cluster.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {

using C = Collective;

class Levels : public testing::Test {
 protected:
  void SetUp() override {
    if (over_network()) GTEST_SKIP() << "the ranks share no host";
  }
  void TearDown() override { unsetenv("SHOAL_TEST_MACHINE"); }
  // `cores` lists each rank's.
  static void place(const std::string& cores) {
    setenv("SHOAL_TEST_MACHINE", ("package:2 numa:1 l3:2 core:2@" + cores).c_str(), 1);
  }
};

// Blocks; round robin; runs whose reducers also send their input across; and some unpinned.
const std::array<std::pair<int, std::string>, 4> placements{{{8, "0,1,2,3,4,5,6,7"},
                                                             {6, "0,4,1,5,2,6"},
                                                             {10, "0,1,2,3,4,0,5,6,7,4"},
                                                             {7, "5,6,-1,0,1,-1,2"}}};

// Floats must have the bits of one reduction in rank order. The last count takes several passes.
void check_reductions(const Communicator& group, Floats floats) {
  std::uint64_t seed = 0;
  for (const auto& [type, op] : {std::pair(DataType::float32, Reduce::sum),
                                 {DataType::float32, Reduce::avg},
                                 {DataType::bfloat16, Reduce::avg},
                                 {DataType::float16, Reduce::sum},
                                 {DataType::float64, Reduce::max},
                                 {DataType::int8, Reduce::avg}}) {
    for (const C collective : {C::all_reduce, C::reduce, C::reduce_scatter}) {
      for (const std::size_t count :
           {0, 3, 1'000, collective == C::reduce_scatter ? 40'001 : 170'001}) {
        if (count > 1'000 && seed % 3 != static_cast<std::uint64_t>(type) % 3) continue;
        seed = mix(seed, count);
        run_case(group, {.collective = collective,
                         .count = count,
                         .type = type,
                         .op = op,
                         .root = static_cast<int>(seed % group.size()),
                         .in_place = seed / 64 % 2 == 0,
                         .memory = Memory::mixed,
                         .floats = floats,
                         .seed = seed});
      }
    }
  }
}

TEST_F(Levels, EveryVariantThatKeepsRankOrderHasItsBits) {
  for (const auto& [ranks, cores] : placements) {
    place(cores);
    on_threads(ranks, [](const Communicator& world) {
      std::vector<int> all(world.size());
      std::iota(all.begin(), all.end(), 0);
      for (const std::string variant : {"gather", "direct", "chain", "star", "pipeline"}) {
        SCOPED_TRACE(variant);
        check_reductions(world.subgroup(all, {.algorithm = "hierarchical " + variant}),
                         Floats::any);
      }
    });
  }
}

TEST_F(Levels, TheOtherVariantsAreExact) {
  place(placements[3].second);
  for (const char* algorithm : {"hierarchical tree", "hierarchical two-shot"}) {
    on_threads(placements[3].first,
               [](const Communicator& world) { check_reductions(world, Floats::exact); },
               {.algorithm = algorithm});
  }
}

TEST_F(Levels, ServeProcessesAndTheirSubgroups) {
  place(placements[0].second);
  on_processes(8,
               [](const Communicator& world) {
                 check_reductions(world, Floats::any);
                 sweep(world, {24, 20'000});
                 if (world.rank() % 3 != 2) sweep(world.subgroup({7, 0, 4, 1, 6, 3}), {500});
               },
               {.algorithm = "hierarchical"});
}

TEST_F(Levels, AreFollowedInEachOfSeveralHosts) {
  place("0,0,4,1,4,5,2");
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    setenv("SHOAL_ALGORITHM", "hierarchical", 1);
    cluster.run({0, 1, 0, 0, 1, 0, 1}, [](const Communicator& world) {
      sweep(world, {24, 20'000}, {.floats = Floats::exact});
      if (world.rank() == 0 || world.rank() == 2 || world.rank() == 3 || world.rank() == 5) {
        sweep(world.subgroup({0, 3, 2, 5}), {500});
      }
    });
  });
}

TEST_F(Levels, ManyUnpinnedRanksKeepRankOrderInGroups) {
  on_threads(19, [](const Communicator& world) { sweep(world, {40}); },
             {.algorithm = "hierarchical"});
}

// The error for ranks that differ in their algorithm names the one that really ran.
TEST_F(Levels, AreUsedByDefaultAndLogged) {
  place(placements[0].second);
  setenv("SHOAL_LOG", "info", 1);
  Job job(8, [](const Job::Self& self) {
    const Communicator world = self.join({.algorithm = self.rank == 7 ? "ring" : ""});
    std::vector<float> data(mib);
    EXPECT_TRUE(
        throws([&] { world.all_reduce(data, data); }, ErrorCode::mismatch, {"hierarchical"}));
  });
  job.finish();
  unsetenv("SHOAL_LOG");
  EXPECT_TRUE(contains(job.log(0), {"levels", "2 sockets, 4 cache domains"}));
}

// A process reads its machine once, so each of these tests starts the program again.
bool is_restarted_with(const char* variable, const char* value) {
  if (getenv(variable) != nullptr) return true;
  const auto& test = *testing::UnitTest::GetInstance()->current_test_info();
  const Outcome outcome = run_program(
      {"env", std::string(variable) + "=" + value, std::filesystem::read_symlink("/proc/self/exe"),
       std::string("--gtest_filter=") + test.test_suite_name() + "." + test.name()});
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  return false;
}

TEST_F(Levels, AreNoneWhereHwlocFindsNothing) {
  if (is_restarted_with("HWLOC_COMPONENTS", "stop")) on_threads(2, check_works);
}

bool pin_to(std::initializer_list<int> cpus) {
  cpu_set_t mask{};
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  return sched_setaffinity(0, sizeof mask, &mask) == 0;
}

// The mode and the mask of nodes, or nothing if this system has no memory policies.
using Policy = std::pair<int, unsigned long>;
std::optional<Policy> policy_of(const void* memory) {
  int mode = 0;
  std::array<unsigned long, 16> nodes{};
  if (syscall(SYS_get_mempolicy, &mode, nodes.data(), 1025UL, memory, 1UL * MPOL_F_ADDR) != 0)
    return {};
  return Policy(mode, nodes[0]);
}

// CPU 0 is on node 0, which every kernel has. CPU 1 is on a node that is not there.
constexpr const char* two_nodes = "numa:2(indexes=0,999) core:1 pu:1";

bool can_test_numa() {
  cpu_set_t mask{};
  const int somewhere = 0;
  return sched_getaffinity(0, sizeof mask, &mask) == 0 && CPU_ISSET(0, &mask) &&
         CPU_ISSET(1, &mask) && policy_of(&somewhere) == Policy(MPOL_DEFAULT, 0);
}

TEST(Numa, AllocatePrefersTheCallersNodeAndNeverFailsForIt) {
  if (!can_test_numa()) GTEST_SKIP() << "needs CPUs 0 and 1, and memory policies";
  if (!is_restarted_with("HWLOC_SYNTHETIC", two_nodes)) return;
  for (const std::size_t bytes : {std::size_t{100}, mib, 32 * mib}) {
    ASSERT_TRUE(pin_to({0}));
    void* const near = allocate(bytes);
    EXPECT_EQ(policy_of(near), Policy(MPOL_PREFERRED, 1));
    deallocate(near);
    ASSERT_TRUE(pin_to({1}));
    void* const far = allocate(bytes);
    std::memset(far, 1, bytes);
    // A block that kept its pages is kept for its own node.
    EXPECT_TRUE(far != near || bytes > mib);
    deallocate(far);
    ASSERT_TRUE(pin_to({0, 1}));
    void* const anywhere = allocate(bytes);
    EXPECT_EQ(policy_of(anywhere), Policy(MPOL_DEFAULT, 0));
    deallocate(anywhere);
  }
  // The user's own policy wins.
  ASSERT_TRUE(pin_to({0}));
  const unsigned long first_node = 1;
  checked(syscall(SYS_set_mempolicy, 1L * MPOL_INTERLEAVE, &first_node, 2UL), "set_mempolicy");
  EXPECT_EQ(policy_of(allocate(4 * mib)), Policy(MPOL_DEFAULT, 0));
}

TEST(Numa, ARanksChannelsAndStagingRingsPreferItsNode) {
  if (!can_test_numa() || over_network()) GTEST_SKIP() << "needs CPUs 0 and 1, and memory policies";
  if (!is_restarted_with("HWLOC_SYNTHETIC", two_nodes)) return;
  Job job(2, [](const Job::Self& self) {
    ASSERT_TRUE(pin_to({self.rank}));
    const Communicator world = self.join();
    run_case(world, {.collective = C::broadcast, .count = 100'000});
    std::size_t preferred = 0;
    std::istringstream maps(read_file("/proc/self/maps"));
    for (std::string line; std::getline(maps, line);) {
      void* start = nullptr;
      void* end = nullptr;
      if (line.find("shoal-job") == line.npos || sscanf(line.c_str(), "%p-%p", &start, &end) != 2)
        continue;
      for (auto* page = static_cast<char*>(start); page != end; page += 4096) {
        preferred += policy_of(page) == Policy(MPOL_PREFERRED, 1) ? 4096 : 0;
      }
    }
    // Both ranks have mapped the ring from which rank 0 sent.
    EXPECT_GE(preferred, 32 * kib);
    world.barrier();
  });
  job.finish();
}

}  // namespace
}  // namespace shoal::test
