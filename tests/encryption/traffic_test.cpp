// What an observer of the network sees of an encrypted job, and what happens if it changes a byte.
#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <array>
#include <atomic>
#include <map>

#include "hosts/cluster.hpp"

namespace {

std::atomic<bool> alters_next_large_send = false;

}  // namespace

// Stands in for a faulty link.
extern "C" [[gnu::visibility("default")]] ssize_t sendmsg(int fd, const msghdr* message,
                                                          int flags) {
  for (const iovec& piece : std::span(message->msg_iov, message->msg_iovlen)) {
    if (piece.iov_len > 3000 && alters_next_large_send.exchange(false))
      static_cast<char*>(piece.iov_base)[2000] ^= 1;
  }
  return syscall(SYS_sendmsg, fd, message, flags);
}

namespace shoal::test {
namespace {

constexpr std::string_view marker = "a recognisable payload ";

// All packets between the hosts of a job that sends `marker` in messages of every kind.
std::string traffic_of_a_job(const Cluster& cluster) {
  const int tap = checked(socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, htons(ETH_P_ALL)), "tap");
  const int buffer = 16 << 20;
  setsockopt(tap, SOL_SOCKET, SO_RCVBUFFORCE, &buffer, sizeof buffer);
  cluster.run({0, 1}, [](const Communicator& world) {
    // Small ones that go to and fro move to half-duplex connections.
    for (int turn = 0; turn < 40; ++turn) {
      std::vector<std::uint8_t> expected;
      for (int copy = 0; copy < (turn < 38 ? 1 : 4000); ++copy)
        expected.insert(expected.end(), marker.begin(), marker.end());
      auto data = world.rank() == turn % 2 ? expected : std::vector<std::uint8_t>(expected.size());
      world.broadcast(data, turn % 2);
      EXPECT_EQ(data, expected);
    }
  });
  std::string traffic;
  std::vector<char> packet(100 * kib);
  for (ssize_t bytes = 0; (bytes = read(tap, packet.data(), packet.size())) > 0;)
    traffic.append(packet.data(), bytes);
  close(tap);
  return traffic;
}

// The extensions of the first ServerHello by their numbers, as RFC 8446 (4.1.3) lays them out.
std::map<int, std::string> server_extensions(const std::string& traffic) {
  const auto byte = [&](std::size_t at) { return static_cast<std::uint8_t>(traffic.at(at)); };
  const auto word = [&](std::size_t at) { return byte(at) << 8 | byte(at + 1); };
  std::map<int, std::string> extensions;
  for (std::size_t at = 0; (at = traffic.find("\x16\x03\x03", at)) != traffic.npos; ++at) {
    if (byte(at + 5) != 2 || word(at + 9) != 0x0303) continue;
    const std::size_t end = at + 5 + word(at + 3);
    for (at += 43 + 1 + byte(at + 43) + 5; at < end; at += 4 + word(at + 2))
      extensions[word(at)] = traffic.substr(at + 4, word(at + 2));
    break;
  }
  return extensions;
}

TEST(EncryptedTraffic, HidesThePayloadUnderTls13WithASharedKeyAndAKeyExchange) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    setenv("SHOAL_ENCRYPT", "0", 1);
    EXPECT_NE(traffic_of_a_job(cluster).find(marker), std::string::npos);

    setenv("SHOAL_ENCRYPT", "1", 1);
    const std::string traffic = traffic_of_a_job(cluster);
    EXPECT_GT(traffic.size(), 8000 * marker.size());
    EXPECT_EQ(traffic.find(marker), traffic.npos);
    constexpr int pre_shared_key = 41;
    constexpr int supported_versions = 43;
    constexpr int key_share = 51;
    std::map<int, std::string> extensions = server_extensions(traffic);
    EXPECT_EQ(extensions[supported_versions], "\x03\x04");
    EXPECT_TRUE(extensions.contains(pre_shared_key));
    EXPECT_GT(extensions[key_share].size(), 32U);
  });
}

TEST(EncryptedTraffic, GivesExactResultsAmongHostsWithSeveralRanks) {
  Cluster::with({.hosts = 2, .networks = 2}, [](const Cluster& cluster) {
    setenv("SHOAL_ENCRYPT", "1", 1);
    setenv("SHOAL_SOCKET_IFNAME", "=eth0,eth1", 1);
    cluster.run({0, 1, 1}, check_briefly);
  });
}

TEST(EncryptedTraffic, WithAFlippedBitIsAnErrorAndNeverData) {
  const Latch failed;
  Job(2, [&](const Job::Self& self) {
    setenv("SHOAL_TRANSPORT", "tcp", 1);
    setenv("SHOAL_ENCRYPT", "1", 1);
    setenv("SHOAL_TOKEN", "a token that is long enough", 1);
    const Communicator world = self.join({.timeout = 20s});
    world.barrier();
    std::vector<int> data(1000, self.rank == 0 ? 7 : 0);
    if (self.rank == 0) {
      alters_next_large_send = true;
      world.broadcast(data, 0);
      EXPECT_TRUE(throws([&] { world.barrier(); }, ErrorCode::peer_died, {"rank 1"}));
    } else {
      EXPECT_TRUE(throws([&] { world.broadcast(data, 0); }, ErrorCode::peer_died,
                         {"rank 0", "altered", "TLS"}));
      EXPECT_EQ(data, std::vector<int>(1000));
    }
    failed.arrive();
    failed.wait(2);
  }).finish();
}

}  // namespace
}  // namespace shoal::test
