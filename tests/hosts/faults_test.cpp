// Ranks, links and clients that misbehave between hosts.
#include <arpa/inet.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "hosts/cluster.hpp"
#include "hosts/frames.hpp"
#include "support/checks.hpp"

namespace shoal::test {
namespace {

void check_kill(const Placement& placement, int victim, Remains remains,
                const Options& options = {}) {
  Cluster::with({.hosts = 4}, [&](const Cluster& cluster) {
    check_survivors(
        {victim, remains, {.count = 300'000, .floats = Floats::exact}},
        [&](const Job::Rank& rank) { return cluster.launch(placement, rank); },
        [&](const Job::Self& /*self*/) { return init(options); });
  });
}

TEST(RemoteDeath, SurvivorsNameTheKilledRankAndShrink) {
  check_kill({0, 0, 1, 1}, 3, Remains::none);
  check_kill({0, 1, 2, 1}, 0, Remains::zombie);
}

TEST(RemoteDeath, SurvivorsNameTheKilledRankAndNotTheirNeighbourInARing) {
  check_kill({0, 1, 2, 3}, 1, Remains::none, {.algorithm = "ring"});
}

TEST(RemoteDeath, IsSeenWhileTheRanksForkedChildLives) {
  check_kill({0, 1, 2, 3}, 2, Remains::forked_child);
  check_kill({0, 1, 0, 1}, 0, Remains::forked_child);
}

TEST(RemoteDeath, IsSeenByRanksThatNeverCommunicatedWithIt) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    const Latch joined;
    const auto rank = [&](const Job::Self& self) {
      const Communicator world = init();
      joined.arrive();
      joined.wait(3);
      if (self.rank == 2) self.die();
      std::array data = {0};
      EXPECT_TRUE(throws([&] { world.recv(data, 2); }, ErrorCode::peer_died, {"rank 2 died"}));
      EXPECT_LT(joined.seconds_since_last_arrival(), 2);
    };
    cluster.launch({0, 1, 2}, rank).finish();
  });
}

// This happens when only one survivor has missed a death, and shrinks to a group that no other
// joins.
TEST(RemoteDeath, EndsABarrierThatWaitsForAnotherRankWhoNeverComes) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    for (const Placement& placement : {Placement{0, 1, 2}, {0, 0, 1}}) {
      for (const int victim : {1, 2}) {
        const Latch failed;
        const auto rank = [&](const Job::Self& self) {
          const Communicator world = init({.timeout = 5s});
          run_case(world, {.collective = Collective::all_to_all});
          world.barrier();
          if (self.rank == victim) {
            sleep_for(100ms);
            self.die();
          }
          if (self.rank != 0) return failed.wait();
          const Communicator group = world.subgroup({0, 1, 2}, {.algorithm = "mesh"});
          EXPECT_TRUE(throws([&] { group.barrier(); }, ErrorCode::peer_died,
                             {rank_name(victim) + " died"}));
          failed.arrive();
        };
        cluster.launch(placement, rank).finish();
      }
    }
  });
}

TEST(RemoteExit, WhatTheRankSentArrivesAndThenItHasLeft) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    // Slow, so that much is still on its way when the send returns.
    cluster.on_host(
        1, [] { configure("tc", "qdisc add dev eth0 root tbf rate 40mbit burst 32k limit 1m"); });
    for (const bool cleans_up : {true, false}) {
      for (const std::size_t count : {1, 200'000}) {
        cluster.run({0, 1}, [&](const Communicator& world) {
          SCOPED_TRACE(text(count, " elements, ", cleans_up ? "with" : "without", " clean-up"));
          std::vector<std::uint32_t> sent(count);
          for (std::size_t i = 0; i < count; ++i) sent[i] = mix(i);
          if (world.rank() == 1) {
            world.send(sent, 0);
            if (!cleans_up) std::exit(0);
            return;
          }
          sleep_for(100ms);
          std::vector<std::uint32_t> received(count);
          world.recv(received, 1);
          EXPECT_TRUE(received == sent);
          EXPECT_TRUE(
              throws([&] { world.recv(received, 1); }, ErrorCode::peer_left, {"rank 1 left"}));
        });
      }
    }
  });
}

TEST(RemoteMismatch, IsNamedOnEveryRank) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    const auto check = [&](const Case& odd, Words words) {
      const Latch arrived;
      cluster.run({0, 1, 2, 0}, [&](const Communicator& world) {
        const Trial trial(world.rank() == 1 ? odd : Case{.count = 1000}, world);
        world.barrier();
        // No rank's failure may reach a peer that is still in the first call.
        arrived.arrive();
        arrived.wait(4);
        const auto calls = [&] {
          trial.start(world);
          trial.check();
          world.barrier();
        };
        EXPECT_TRUE(throws(calls, ErrorCode::mismatch, {"#2", "rank 1"}));
        EXPECT_LT(arrived.seconds_since_last_arrival(), 1);
        trial.check_guards();
        EXPECT_TRUE(throws([&] { world.barrier(); }, ErrorCode::mismatch, words));
      });
    };
    check({.count = 0}, {"1000 x float32", " 0 x float32"});
    check({.count = mib}, {"1000 x float32", "1048576 x float32"});
    check({.count = 1000, .type = DataType::int32}, {"x float32", "x int32"});
    check({.count = 1000, .op = Reduce::max}, {"sum", "max"});
    check({.collective = Collective::broadcast, .count = 1000}, {"all_reduce", "broadcast"});
  });
}

TEST(RemoteMismatch, WhoseMessageComesAfterTheGroupsEndIsAWarning) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    Job job = cluster.launch({0, 1}, [&](const Job::Self& self) {
      const Communicator world = init();
      // Both are the root, so neither waits.
      if (self.rank == 1) world.barrier();
      std::array data = {0};
      world.subgroup({0, 1}, {.name = "pair"}).broadcast(data, self.rank);
      if (self.rank == 0) world.barrier();
      world.barrier();
    });
    job.finish();
    for (const int rank : {0, 1}) {
      EXPECT_TRUE(contains(job.log(rank), {"warn", "broadcast #1", "pair", "root 0", "root 1"}));
    }
  });
}

TEST(RemoteAbort, EndsEveryRanksWaitAndSparesOtherGroups) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    const Latch aborted;
    cluster.run({0, 1, 2, 0}, [&](const Communicator& world) {
      const Communicator doomed = world.subgroup({0, 1, 2, 3}, {.name = "doomed"});
      if (world.rank() == 2) {
        sleep_for(200ms);
        aborted.arrive();
        doomed.abort();
      } else {
        EXPECT_TRUE(throws([&] { run_case(doomed, {.count = 300'000}); }, ErrorCode::aborted,
                           {"doomed", "rank 2"}));
      }
      EXPECT_LT(aborted.seconds_since_last_arrival(), 1);
      check_briefly(world);
    });
  });
}

// Sends a part of `in` to each rank until a call fails. What a successful call gives must be right.
[[noreturn]] void exchange_until_failure(const Communicator& group, std::span<std::uint8_t> in,
                                         std::span<std::uint8_t> out, bool point_to_point) {
  const std::size_t part = in.size() / group.size();
  std::vector<std::uint8_t> expected(out.size());
  Batch batch;
  for (int peer = 0; peer < group.size(); ++peer) {
    std::memset(&expected[peer * part], peer + 1, part);
    batch.send(in.subspan(peer * part, part), peer).recv(out.subspan(peer * part, part), peer);
  }
  std::memset(in.data(), group.rank() + 1, in.size());
  for (;;) {
    std::memset(out.data(), 0, out.size());
    point_to_point ? group.run(batch) : group.all_to_all(in, out);
    EXPECT_EQ(std::memcmp(out.data(), expected.data(), out.size()), 0);
  }
}

// A late access to a buffer would crash the rank, or break a connection that `world` shares.
TEST(RemoteAbort, InTheMiddleOfAPayloadFreesTheBuffersAtOnce) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    cluster.run({0, 1, 1}, [](const Communicator& world) {
      constexpr std::size_t bytes = 12 * mib;
      for (int round = 0; round < 12; ++round) {
        const Communicator doomed = world.subgroup({0, 1, 2});
        const std::shared_ptr<void> memory = map_across_fork(2 * bytes);
        const std::span both(static_cast<std::uint8_t*>(memory.get()), 2 * bytes);
        std::memset(both.data(), 0, both.size());
        world.barrier();
        const std::jthread aborter([&] {
          sleep_for(20ms + round * 3ms);
          if (world.rank() == round % 3) doomed.abort();
        });
        const auto exchange = [&] {
          exchange_until_failure(doomed, both.first(bytes), both.last(bytes), round % 2 == 1);
        };
        EXPECT_TRUE(throws(exchange, ErrorCode::aborted));
        checked(mprotect(both.data(), both.size(), PROT_NONE), "mprotect");
        run_case(world, {.count = 100'003, .floats = Floats::exact});
      }
    });
  });
}

TEST(RemoteStop, ForLongerThanTheKeepAliveLimitIsNoFailure) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    setenv("SHOAL_KEEPALIVE", "1", 1);
    const Latch busy;
    const Latch resumed;
    Job job = cluster.launch({0, 1, 2}, [&](const Job::Self& /*self*/) {
      const Communicator world = init();
      world.barrier();
      busy.arrive();
      for (std::array done = {0}; done[0] == 0; world.all_reduce(done, done, Reduce::min)) {
        run_case(world, {.count = mib, .floats = Floats::exact});
        done[0] = resumed.arrivals();
      }
    });
    busy.wait(3);
    job.stop(1);
    sleep_for(3500ms);
    job.resume(1);
    resumed.arrive();
    job.finish();
  });
}

// When busy, data is left unacknowledged. When idle, only the keep-alive can notice.
void check_cut(bool busy) {
  Cluster::with({.hosts = 3}, [&](const Cluster& cluster) {
    setenv("SHOAL_KEEPALIVE", "2", 1);
    const Latch ready;
    const Latch cut;
    const Latch failed;
    Job job = cluster.launch({0, 1, 2}, [&](const Job::Self& self) {
      const Communicator world = init();
      const Trial trial({.count = 100'000, .floats = Floats::exact}, world);
      trial.start(world);
      ready.arrive();
      const auto work = [&] {
        for (std::array data = {0};;)
          busy ? trial.start(world) : world.recv(data, self.rank == 2 ? 0 : 2);
      };
      EXPECT_TRUE(throws(work, ErrorCode::peer_died, {self.rank == 2 ? "rank " : "rank 2 died"}));
      EXPECT_LT(cut.seconds_since_last_arrival(), 2 + 2);
      failed.arrive();
      failed.wait(3);
      if (self.rank == 2) {
        EXPECT_TRUE(throws([&] { world.shrink(); }, ErrorCode::system, {"majority", "1 of 3"}));
        return;
      }
      const Communicator survivors = world.shrink();
      EXPECT_EQ(survivors.world_ranks(), std::vector({0, 1}));
      check_briefly(survivors);
    });
    ready.wait(3);
    sleep_for(100ms);
    configure("ip", "link set dev " + Cluster::port(2) + " down");
    cut.arrive();
    job.finish();
  });
}

TEST(Link, CutDuringACollectiveIsNamedWithinTheKeepAliveLimit) { check_cut(true); }

TEST(Link, CutWhileIdleIsNamedWithinTheKeepAliveLimit) { check_cut(false); }

// Ranks that reach each other over TCP, with UCX told to use a device that leads nowhere.
TEST(Link, ThatUcxCannotUseIsNamedThoughThePeerLives) {
  setenv("SHOAL_TRANSPORT", "ucx", 1);
  setenv("UCX_TLS", "tcp", 1);
  setenv("UCX_NET_DEVICES", "lo", 1);
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    const Latch failed;
    const auto rank = [&](const Job::Self& /*self*/) {
      std::optional<Communicator> world;
      try {
        world = init();
      } catch (const Error& error) {
        if (error.code() != ErrorCode::unsupported) throw;
        GTEST_SKIP() << error.what();
      }
      // The rank that gives up first resets the connection, so the other sees a different error.
      if (throws([&] { world->barrier(); }, ErrorCode::peer_died, {"UCX_NET_DEVICES"}))
        failed.arrive();
      EXPECT_TRUE(eventually([&] { return failed.arrivals() > 0; }, 5s));
    };
    cluster.launch({0, 1}, rank).finish();
  });
}

TEST(Link, ThatLosesPacketsChangesNoResult) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    // At the bridge, where the sender cannot see the drop.
    configure("tc",
              "qdisc add dev " + Cluster::port(1) + " root tbf rate 100mbit burst 8k limit 12k");
    cluster.run({0, 1, 2}, check_briefly);
    const std::string counters =
        run_program({"tc", "-s", "qdisc", "show", "dev", Cluster::port(1)}).output;
    EXPECT_TRUE(contains(counters, {"dropped "}));
    EXPECT_FALSE(contains(counters, {"dropped 0,"}));
  });
}

// Clients that reset, close, stay silent or send junk. Some stay as long as the process does.
void send_strays(const std::string& host, int port) {
  const auto dial = [&](const std::string& bytes) {
    sockaddr_in address{AF_INET, htons(port), {inet_addr(host.c_str())}, {}};
    const int client = checked(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
    checked(connect(client, reinterpret_cast<sockaddr*>(&address), sizeof address), "connect");
    send(client, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    return client;
  };
  const int resetting = dial("ab");
  const linger at_once{1, 0};
  checked(setsockopt(resetting, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once), "setsockopt");
  close(resetting);
  close(dial(""));
  dial("");
  dial("x");
  dial("GET / HTTP/1.1\r\nHost: localhost\r\nUser-Agent: a health check\r\nAccept: */*\r\n\r\n");
  dial(std::string(5000, '\0'));
  dial(std::string(5000, '\xff'));
  std::string junk(20'000, 0);
  for (std::size_t i = 0; i < junk.size(); ++i) junk[i] = static_cast<char>(mix(i));
  dial(junk);

  // Well-formed frames from somebody without the job's key.
  const std::string close_frame = bytes_of(Frame{.kind = Kind::close});
  dial(close_frame);
  for (const int rank : {0, 1}) {
    auto hello = detail::Handshake::dial({1, 2}, 1 - rank, rank, 0);
    dial(take_output(hello) + std::string(sizeof(detail::Mac), 'x') + close_frame);
    auto leaving = detail::Handshake::close_notice({1, 2}, 1 - rank, rank);
    dial(take_output(leaving));
  }
}

TEST(Strays, AtTheBootstrapPortAreIgnored) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    const Latch sent;
    Job job = cluster.launch({0, 1}, [&](const Job::Self& self) {
      if (self.rank == 1) sent.wait();
      check_briefly(init({.timeout = 5s}));
    });
    cluster.on_host(
        0, [] { await([] { return listening_ports() == std::vector{master_port + 1}; }); });
    cluster.on_host(2, [&] { send_strays(cluster.address(0), master_port + 1); });
    sent.arrive();
    job.finish();
  });
}

TEST(Strays, AtARanksListenerAreIgnored) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    const Latch ready;
    const Latch sent;
    // Before the ranks have connected to each other, and after.
    Job job = cluster.launch({0, 1}, [&](const Job::Self& /*self*/) {
      const Communicator world = init({.timeout = 5s});
      for (const int round : {1, 2}) {
        ready.arrive();
        sent.wait(round);
        check_briefly(world);
      }
    });
    for (const int round : {1, 2}) {
      ready.wait(2 * round);
      for (const int host : {0, 1}) {
        std::vector<int> ports;
        cluster.on_host(host, [&] { ports = listening_ports(); });
        // UCX's TCP transport has a port of its own.
        ASSERT_EQ(ports.size(), over_ucx() ? 2U : 1U);
        for (const int port : ports)
          cluster.on_host(2, [&] { send_strays(cluster.address(host), port); });
      }
      sent.arrive();
    }
    job.finish();
  });
}

}  // namespace
}  // namespace shoal::test
