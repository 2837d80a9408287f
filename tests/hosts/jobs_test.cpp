// Jobs without faults on several hosts: their results, and what they put on each network.
#include <algorithm>
#include <array>
#include <deque>

#include "hosts/cluster.hpp"
#include "support/checks.hpp"

namespace shoal::test {
namespace {

using C = Collective;

constexpr Case exact{.memory = Memory::mixed, .floats = Floats::exact};
constexpr std::array divisible = {C::all_gather, C::reduce_scatter, C::all_reduce};

void check_placement(const Placement& placement) {
  Cluster::with({.hosts = 3}, [&](const Cluster& cluster) {
    cluster.run(placement, [](const Communicator& world) {
      sweep(world, {0, 1, 232, 233, 4097, 65'537}, exact);
      for (const C collective : every_collective) {
        const bool whole = collective == C::all_reduce || collective == C::reduce ||
                           collective == C::broadcast || collective == C::send;
        run_case(world, {.collective = collective,
                         .count = (whole ? mib : mib / world.size()) + 1,
                         .root = world.size() - 1,
                         .floats = Floats::exact});
      }
    });
    EXPECT_GT(cluster.bytes_sent(), 8 * mib);
  });
}

TEST(Hosts, CollectivesAreExactWithOneRankEach) { check_placement({0, 1, 2}); }

TEST(Hosts, CollectivesAreExactWithTwoRanksEach) { check_placement({0, 0, 1, 1}); }

TEST(Hosts, CollectivesAreExactWithUnequalAndInterleavedRanks) {
  check_placement({1, 0, 2, 0, 1, 0});
}

TEST(Hosts, EveryForcedAlgorithmIsExact) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    for (const Placement& placement : {Placement{0, 1, 0, 1}, Placement{0, 1, 2, 1, 1}}) {
      cluster.run(placement, [](const Communicator& world) {
        for (const char* algorithm :
             {"mesh", "mesh star", "ring", "rhd", "nhr", "hierarchical", "concurrent_mesh_nhr"}) {
          const auto group = world.split(0, 0, {.name = algorithm, .algorithm = algorithm}).value();
          sweep(group, {1, 5000}, exact);
          for (const C collective :
               {C::all_reduce, C::reduce, C::broadcast, C::all_gather, C::reduce_scatter}) {
            run_case(
                group,
                {.collective = collective, .count = 150'001, .root = 1, .floats = Floats::exact});
          }
        }
      });
    }
  });
}

TEST(Hosts, RandomCallsInFlightTogetherAreExact) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    cluster.run({0, 1, 0, 2}, [](const Communicator& world) {
      for (int round = 0; round < 15; ++round) {
        std::deque<Trial> trials;
        std::vector<Handle> handles;
        for (int call = 0; call < 32; ++call) {
          Case what = random_case(mix(round, call), world.size());
          what.floats = Floats::exact;
          handles.push_back(trials.emplace_back(what, world).start(world.async()));
        }
        for (const Handle& handle : handles) handle.wait();
        for (const Trial& trial : trials) trial.check();
      }
    });
  });
}

TEST(Hosts, SubgroupsWorkWithinAndAcrossThem) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    cluster.run({0, 0, 1, 1, 2}, [](const Communicator& world) {
      for (const std::vector<int>& ranks : {std::vector{3, 2}, {4, 0}, {1, 3, 0}, {4, 2, 1, 3}}) {
        if (std::count(ranks.begin(), ranks.end(), world.rank()) == 0) continue;
        const Communicator group = world.subgroup(ranks);
        EXPECT_EQ(group.world_ranks(), ranks);
        check_briefly(group);
      }
      check_briefly(world.split(world.rank() % 2, -world.rank()).value());
    });
  });
}

TEST(Hosts, LargeSendsThatStartBeforeTheirReceivesComplete) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    cluster.run({0, 1}, [](const Communicator& world) {
      const auto message_of = [](int rank) {
        std::vector<std::uint64_t> message(3 * mib);
        for (std::size_t i = 0; i < message.size(); ++i) message[i] = 2 * i + rank;
        return message;
      };
      const int peer = 1 - world.rank();
      const std::vector out = message_of(world.rank());
      std::vector<std::uint64_t> in(out.size());
      const Handle sending = world.async().send(out, peer);
      world.barrier();
      world.recv(in, world.rank() == 0 ? peer : any_source);
      sending.wait();
      EXPECT_TRUE(in == message_of(peer));
    });
  });
}

TEST(Hosts, RanksMayExitRightAfterACollective) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    for (const C collective : every_collective) {
      cluster.run({0, 1, 2, 1}, [&](const Communicator& world) {
        run_case(world, {.collective = collective, .count = 30'000, .floats = Floats::exact});
        std::exit(0);
      });
    }
  });
}

TEST(Hosts, ReproducibleSumsHaveTheBitsOfOneHost) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    setenv("SHOAL_REPRODUCIBLE", "1", 1);
    // All are compared with the same reference, on values whose rounding shows the order.
    for (const Placement& placement : {Placement{0, 0, 0, 0}, {0, 0, 1, 1}, {1, 0, 2, 1}}) {
      cluster.run(placement, [](const Communicator& world) {
        for (const C collective : {C::all_reduce, C::reduce, C::reduce_scatter}) {
          for (const DataType type : {DataType::float32, DataType::bfloat16}) {
            for (const std::size_t count : {7, 3000, 200'001}) {
              run_case(world, {.collective = collective, .count = count, .type = type, .root = 2});
            }
          }
        }
      });
    }
  });
}

TEST(Hosts, AHierarchicalAllReduceSendsLittleMoreThanTheMinimum) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    for (const Placement& placement : {Placement{0, 0, 1, 1, 2, 2}, {0, 1, 2, 1, 1, 0}}) {
      const double before = cluster.bytes_sent();
      cluster.run(placement,
                  [](const Communicator& world) {
                    run_case(world, {.count = mib, .floats = Floats::exact});
                  },
                  {.algorithm = "hierarchical"});
      // Each element crosses to one host from the two others, and its sum goes back to both.
      const double ratio = (cluster.bytes_sent() - before) / (4 * mib * sizeof(float));
      EXPECT_GE(ratio, 1);
      EXPECT_LT(ratio, 1.1);
    }
  });
}

TEST(Hosts, ARankThatWaitsForSecondsUsesUnderTwoPercentOfACore) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    cluster.run({0, 1, 2, 0}, check_idle);
  });
}

// The first network's part of the bytes that a large call sends between three hosts.
double first_share(const Cluster& cluster, C collective, const Options& options) {
  const Latch joined;
  const Latch counted;
  Job job = cluster.launch({0, 1, 2}, [&](const Job::Self& /*self*/) {
    const Communicator world = init(options);
    joined.arrive();
    counted.wait();
    run_case(world, {.collective = collective, .count = 250'001, .floats = Floats::exact});
  });
  joined.wait(3);
  const std::array before = {cluster.bytes_sent(0), cluster.bytes_sent(1)};
  counted.arrive();
  job.finish();
  const double first = cluster.bytes_sent(0) - before[0];
  return first / (first + cluster.bytes_sent(1) - before[1]);
}

void with_two_fabrics(const std::function<void(const Cluster&)>& body) {
  setenv("SHOAL_SOCKET_IFNAME", "eth0,eth1", 1);
  Cluster::with({.hosts = 3, .networks = 2}, body);
}

TEST(Fabrics, ConcurrentCallsAreExactForTailsOneElementAndAShareNearZero) {
  with_two_fabrics([](const Cluster& cluster) {
    const auto work = [](const Communicator& world) {
      for (const C collective : divisible) {
        for (const std::size_t count : {0, 1, 2, 3, 5, 63, 64, 65, 4099, 100'003}) {
          for (const bool in_place : {false, true}) {
            run_case(world, {.collective = collective,
                             .count = count,
                             .type = in_place ? DataType::int8 : DataType::float64,
                             .in_place = in_place,
                             .floats = Floats::exact});
          }
        }
      }
    };
    for (const auto& [rates, placement] :
         {std::pair("eth0=150Mbit,eth1=50Mbit", Placement{0, 1, 2}),
          {"eth0=150Mbit,eth1=50Mbit", {0, 1, 2, 1}},
          {"eth0=10Gbit,eth1=1Kbit", {0, 1, 2}},
          {"eth0=1Kbit,eth1=10Gbit", {0, 1, 0, 1}}}) {
      setenv("SHOAL_BANDWIDTH", rates, 1);
      cluster.run(placement, work, {.algorithm = "concurrent_mesh_nhr"});
    }
  });
}

TEST(Fabrics, BytesAreSplitAsTheGivenRatesAre) {
  with_two_fabrics([](const Cluster& cluster) {
    setenv("SHOAL_BANDWIDTH", "eth0=150Mbit,eth1=50Mbit", 1);
    for (const C collective : divisible) {
      EXPECT_NEAR(first_share(cluster, collective, {.algorithm = "concurrent_mesh_nhr"}), 0.75,
                  0.05)
          << to_string(collective);
    }
    // The selector needs no help.
    setenv("SHOAL_BANDWIDTH", "eth0=50Mbit,eth1=150Mbit", 1);
    EXPECT_NEAR(first_share(cluster, C::all_gather, {}), 0.25, 0.05);
  });
}

TEST(Fabrics, BytesAreSplitAsTheMeasuredRatesAre) {
  with_two_fabrics([](const Cluster& cluster) {
    for (const int host : {0, 1, 2}) {
      // So slow that the links set the pace even on a busy machine.
      cluster.on_host(host, [] {
        configure("tc",
                  "qdisc add dev eth0 root tbf rate 45mbit burst 32k limit 1m\n"
                  "qdisc add dev eth1 root tbf rate 15mbit burst 32k limit 1m");
      });
    }
    setenv("SHOAL_BANDWIDTH", "measure", 1);
    EXPECT_NEAR(first_share(cluster, C::all_gather, {.algorithm = "concurrent_mesh_nhr"}), 0.75,
                0.12);
  });
}

}  // namespace
}  // namespace shoal::test
