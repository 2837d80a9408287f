// Reductions whose partial results are wider than their elements, on several hosts.
#include <array>

#include "hosts/cluster.hpp"
#include "shoal/explain.hpp"
#include "support/float_modes.hpp"

namespace shoal::test {
namespace {

void check_wide_reductions(const Communicator& group) {
  std::uint64_t seed = 0;
  for (const auto& [type, op] : {std::pair(DataType::int8, Reduce::avg),
                                 {DataType::uint64, Reduce::avg},
                                 {DataType::float16, Reduce::avg},
                                 {DataType::float16, Reduce::prod},
                                 {DataType::bfloat16, Reduce::sum},
                                 {DataType::float32, Reduce::avg}}) {
    for (const Collective collective :
         {Collective::all_reduce, Collective::reduce, Collective::reduce_scatter}) {
      for (const std::size_t bytes : {40, 140'000}) {
        ++seed;
        run_case(group, {.collective = collective,
                         .count = bytes / size_of(type) + 1,
                         .type = type,
                         .op = op,
                         .root = static_cast<int>(mix(seed) % group.size()),
                         .in_place = mix(seed, 1) % 2 == 0,
                         .floats = Floats::exact,
                         .seed = seed});
      }
    }
  }
}

TEST(Hosts, AveragesAndSixteenBitFloatsAreRightUnderEveryAlgorithm) {
  Cluster::with({.hosts = 3, .networks = 2}, [](const Cluster& cluster) {
    setenv("SHOAL_SOCKET_IFNAME", "eth0,eth1", 1);
    setenv("SHOAL_BANDWIDTH", "eth0=300Mbit,eth1=100Mbit", 1);
    for (const Placement& placement : {Placement{0, 0, 1, 1}, Placement{0, 1, 2, 1, 0}}) {
      cluster.run(placement, [](const Communicator& world) {
        std::array value{Float16(40000.0F)};
        world.all_reduce(value, value, Reduce::avg);
        EXPECT_EQ(float(value[0]), 40000);
        for (const char* algorithm : {"", "hierarchical", "concurrent_mesh_nhr", "rhd"}) {
          check_wide_reductions(
              world.split(0, 0, {.name = algorithm, .algorithm = algorithm}).value());
        }
      });
    }
  });
}

TEST(Hosts, SixteenBitSumsSendWhatExplainPredicts) {
  // Each host sends `messages` times the message. A sum is twice as wide only until it is reduced.
  for (const auto& [each, messages] :
       {std::pair(Placement{0, 1, 2}, 4.0 / 3), {Placement{0, 0, 0, 1, 1, 1}, 1.5}}) {
    const Placement& placement = each;
    const int hosts = placement.back() + 1;
    const double expected = messages * 4 * mib;
    const Explanation explained = explain({.ranks = static_cast<int>(placement.size()),
                                           .bytes = 4 * mib,
                                           .type = DataType::bfloat16,
                                           .hosts = placement});
    EXPECT_NEAR(explained.chosen().link_bytes, expected, 1);
    Cluster::with({.hosts = hosts}, [&](const Cluster& cluster) {
      cluster.run(placement, [](const Communicator& world) {
        run_case(world, {.count = 2 * mib, .type = DataType::bfloat16, .floats = Floats::exact});
      });
      EXPECT_NEAR(cluster.bytes_sent() / hosts / expected, 1.05, 0.06);
    });
  }
}

TEST(Hosts, RanksThatRoundDifferentlySplitAMessageAlike) {
  Cluster::with({.hosts = 2, .networks = 2}, [](const Cluster& cluster) {
    setenv("SHOAL_SOCKET_IFNAME", "eth0,eth1", 1);
    // Three quarters of these slices end in the middle of a cache line.
    setenv("SHOAL_BANDWIDTH", "eth0=300Mbit,eth1=100Mbit", 1);
    const auto body = [](const Job::Self& self) {
      const InMode in_mode(self.rank == 0 ? Mode::upward : Mode::downward);
      const Communicator world = init({.algorithm = "concurrent_mesh_nhr"});
      for (const std::size_t lines : {2, 1002, 1006}) {
        std::vector<int> data(2 * lines * 16, self.rank + 1);
        world.all_reduce(data, data);
        EXPECT_TRUE(data == std::vector<int>(data.size(), 3));
      }
    };
    cluster.launch({0, 1}, body).finish();
  });
}

}  // namespace
}  // namespace shoal::test
