// What a completed call sent arrives, however its process ends.
#include <array>

#include "hosts/cluster.hpp"

namespace shoal::test {
namespace {

std::vector<std::uint32_t> pattern(std::size_t count, int seed) {
  std::vector<std::uint32_t> data(count);
  for (std::size_t i = 0; i < count; ++i) data[i] = mix(seed, i);
  return data;
}

// Sends enough that a pair of ranks adds its half-duplex connections.
void trade_small_messages(const Communicator& world) {
  std::array data = {0};
  for (int call = 0; call < 200; ++call) world.all_reduce(data, data);
}

// Rank 1 ends at once after a broadcast, while rank 0 sends it messages that it never reads.
void check_last_broadcast(const Cluster& cluster, std::size_t count, bool is_first_call) {
  SCOPED_TRACE(text(count, " elements", is_first_call ? ", in the first call" : ""));
  const auto rank = [&](const Job::Self& self) {
    const Communicator world = init({.timeout = 20s});
    const Communicator other = world.subgroup({0, 1});
    if (!is_first_call) trade_small_messages(world);
    std::vector data = pattern(count, self.rank);
    if (self.rank == 1) {
      world.broadcast(data, 1);
      is_first_call ? _exit(0) : self.die();
    }
    const Handle broadcast = world.async().broadcast(data, 1);
    const std::array word = {0};
    std::vector<Handle> unread;
    while (!broadcast.test()) {
      unread.push_back(other.async().send(word, 1));
      sleep_for(5ms);
    }
    broadcast.wait();
    EXPECT_TRUE(data == pattern(count, 1));
    EXPECT_TRUE(throws([&] { world.barrier(); }, ErrorCode::peer_died, {"rank 1 died"}));
  };
  cluster.launch({0, 1}, rank).finish();
}

TEST(Delivery, OutlastsTheSenderOnASlowLink) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    cluster.on_host(
        1, [] { configure("tc", "qdisc add dev eth0 root tbf rate 40mbit burst 32k limit 1m"); });
    for (const std::size_t count : {1, 15'000, 400'000}) {
      for (const bool is_first_call : {true, false})
        check_last_broadcast(cluster, count, is_first_call);
    }
  });
}

TEST(Delivery, OutlastsTheSenderOnALinkThatLosesPackets) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    configure("tc",
              "qdisc add dev " + Cluster::port(0) + " root tbf rate 100mbit burst 8k limit 12k");
    for (const std::size_t count : {15'000, 200'000}) check_last_broadcast(cluster, count, false);
  });
}

TEST(Delivery, OfSmallMessagesWhoseFirstPacketsAreLostOutlastsTheSender) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    const Latch ready;
    const Latch dropping;
    const auto rank = [&](const Job::Self& self) {
      const Communicator world = init({.timeout = 20s});
      const Communicator other = world.subgroup({0, 1});
      trade_small_messages(world);
      ready.arrive();
      dropping.wait();
      std::array word = {0};
      if (self.rank == 1) {
        for (word[0] = 0; word[0] < 4; ++word[0]) world.send(word, 0);
        _exit(0);
      }
      sleep_for(50ms);
      const std::array unread = {other.async().send(word, 1), other.async().send(word, 1),
                                 other.async().send(word, 1)};
      for (int expected = 0; expected < 4; ++expected) {
        world.recv(word, 1);
        EXPECT_EQ(word[0], expected);
      }
    };
    Job job = cluster.launch({0, 1}, rank);
    ready.wait(2);
    Cluster::drop_towards(0);
    dropping.arrive();
    sleep_for(150ms);
    Cluster::restore(0);
    job.finish();
  });
}

// The sender must wait longer for its data than it would for a close notice.
TEST(Delivery, ToAStoppedRankIsAwaitedByACleanExit) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    const Latch ready;
    const Latch stopped;
    const Latch left;
    cluster.on_host(0, [] { write_file("/proc/sys/net/ipv4/tcp_rmem", "4096 8192 8192"); });
    const auto rank = [&](const Job::Self& self) {
      std::optional world = init();
      world->barrier();
      ready.arrive();
      stopped.wait();
      std::vector data = pattern(8000, self.rank);
      world->broadcast(data, 1);
      EXPECT_TRUE(data == pattern(8000, 1));
      world.reset();
      left.arrive();
    };
    Job job = cluster.launch({0, 1}, rank);
    ready.wait(2);
    job.stop(0);
    stopped.arrive();
    sleep_for(2500ms);
    EXPECT_EQ(left.arrivals(), 0);
    job.resume(0);
    job.finish();
  });
}

TEST(Delivery, OfASmallSendDoesNotWaitForThePeerToCall) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    const Latch sent;
    cluster.run({0, 1}, [&](const Communicator& world) {
      std::array word = {world.rank()};
      world.send(word, 1 - world.rank());
      sent.arrive();
      sent.wait(2);
      world.recv(word, 1 - world.rank());
      EXPECT_EQ(word[0], 1 - world.rank());
    });
  });
}

// Each acknowledgement that travels alone costs about a third as much as a small message.
TEST(SmallMessages, CarryEachOthersAcknowledgements) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    cluster.run({0, 1}, [](const Communicator& world) {
      const auto packets_sent = [] {
        return std::stoi(run_program({"awk", "/eth0:/ { print $11 }", "/proc/net/dev"}).output);
      };
      constexpr int messages = 2000;
      trade_small_messages(world);
      const int before = packets_sent();
      std::array word = {0};
      for (int call = 0; call < messages / 2; ++call) world.all_reduce(word, word);
      for (int call = 0; call < messages / 2; ++call) {
        if (world.rank() == 0) world.send(word, 1);
        world.recv(word, 1 - world.rank());
        if (world.rank() == 1) world.send(word, 0);
      }
      const int packets = packets_sent() - before;
      EXPECT_GE(packets, messages);
      EXPECT_LT(packets, 1.25 * messages);
    });
  });
}

}  // namespace
}  // namespace shoal::test
