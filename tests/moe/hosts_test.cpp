// Route, dispatch and combine between hosts, which are network namespaces.
#include <cmath>

#include "hosts/cluster.hpp"
#include "moe/cases.hpp"

namespace shoal::test {
namespace {

TEST(MoeHosts, AreRightWhenUnequalAndInterleaved) {
  Cluster::with({3}, [](const Cluster& cluster) {
    cluster.run({0, 1, 0, 2, 0, 1}, [](const Communicator& world) {
      for (int seed = 0; seed < 12; ++seed) {
        MoeRank(MoeCase::random(seed, 6), world.rank()).run(world);
      }
      check_briefly(world);
      MoeRank({.tokens = {90, 0, 70, 80, 9, 99}, .hidden = 2049, .top_k = 3}, world.rank())
          .run(world);
    });
  });
}

TEST(MoeHosts, CarryEachTokenOnceAndOneSumBack) {
  Cluster::with({2}, [](const Cluster& cluster) {
    const MoeCase spec{.tokens = {40, 40, 40, 40}, .hidden = 2048, .top_k = 8, .experts = {64}};
    double payload = 0;
    for (int rank = 0; rank < 4; ++rank) {
      const MoeRank data(spec, rank);
      for (std::size_t token = 0; token < 40; ++token) {
        const std::vector<int> rows = data.rows_by_rank(token);
        const int there = rank < 2 ? rows[2] + rows[3] : rows[0] + rows[1];
        payload += there == 0 ? 0 : 2048 * (there == 1 ? 2 + 2 : 2 + 4);
      }
    }
    cluster.run({0, 0, 1, 1},
                [&](const Communicator& world) { MoeRank(spec, world.rank()).run(world); });
    EXPECT_GE(cluster.bytes_sent(), payload);
    // Sums for each rank would take 1.7 times as much. The margin is for resent packets.
    EXPECT_LE(cluster.bytes_sent(), 1.3 * payload);
  });
}

// A hash of every rank's combined output, from values whose sum depends on its order.
std::uint64_t hash_of_rounded_sums(const Communicator& world) {
  std::array<int, std::size_t{20} * 6> ids{};
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int>(mix(i, world.rank()) % 8);
  Routing routing;
  world.route({ids, 20, 6}, {8}, routing);
  std::vector<float> rows(routing.rows() * 9);
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = std::sin(static_cast<float>(i));
  std::vector<float> out(std::size_t{20} * 9);
  world.combine(routing, rows, {}, out, 9);
  std::array<std::uint64_t, 1> hash{};
  for (const float value : out) hash[0] = mix(hash[0], std::bit_cast<std::uint32_t>(value));
  world.all_reduce(hash, hash);
  return hash[0];
}

TEST(MoeHosts, DoNotChangeTheBitsInTheReproducibleMode) {
  const Options options{.reproducible = true};
  std::atomic<std::uint64_t> in_one_host = 0;
  on_threads(
      4, [&](const Communicator& world) { in_one_host = hash_of_rounded_sums(world); }, options);
  Cluster::with({2}, [&](const Cluster& cluster) {
    const auto compare = [&](const Communicator& world) {
      EXPECT_EQ(hash_of_rounded_sums(world), in_one_host);
      MoeRank({.tokens = {9, 8, 7, 60}, .hidden = 1500, .top_k = 4}, world.rank()).run(world);
    };
    cluster.run({0, 1, 1, 0}, compare, options);
  });
}

TEST(MoeHosts, MustAgreeOnTheReproducibleMode) {
  Cluster::with({2}, [](const Cluster& cluster) {
    cluster.run({0, 0, 1, 1}, [](const Communicator& world) {
      const Communicator group = world.subgroup({0, 1, 2, 3}, {.reproducible = world.rank() == 0});
      const auto call = [&] { MoeRank({.tokens = {1, 2, 3, 4}}, world.rank()).run(group); };
      EXPECT_TRUE(throws(call, ErrorCode::mismatch, {"reproducible mode"}));
    });
  });
}

TEST(MoeHosts, AllLearnOfABadIdBehindARelay) {
  Cluster::with({2}, [](const Cluster& cluster) {
    cluster.run({0, 0, 1, 1}, [](const Communicator& world) {
      Routing routing;
      const auto call = [&] { world.route({std::vector{world.rank()}, 1, 1}, {3}, routing); };
      EXPECT_TRUE(throws(call, ErrorCode::invalid_argument, {"on rank 3", "expert 3"}));
    });
  });
}

}  // namespace
}  // namespace shoal::test
