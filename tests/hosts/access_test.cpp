// Who can join a job that starts: where it listens, what it sends, and whose secret it takes.
#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <set>

#include "hosts/cluster.hpp"

namespace shoal::test {
namespace {

using AddressSet = std::set<std::string>;

// The addresses that are listened on in the caller's namespace.
AddressSet listened_addresses() {
  AddressSet found;
  std::istringstream lines(run_program({"ss", "-Hltn"}).output);
  for (std::string state, received, sent, local, rest;
       lines >> state >> received >> sent >> local && std::getline(lines, rest);) {
    found.insert(local.substr(0, local.rfind(':')));
  }
  return found;
}

// Checks the listeners of rank 0's host, while the job waits for its last rank.
void expect_listeners(const Cluster& cluster, const Placement& placement,
                      const AddressSet& expected,
                      const std::function<Communicator(const Job::Self&)>& join) {
  const Latch began;
  const Latch seen;
  Job job = cluster.launch(placement, [&](const Job::Self& self) {
    began.arrive();
    if (self.rank == self.size - 1) seen.wait();
    join(self).barrier();
  });
  began.wait(static_cast<int>(placement.size()));
  cluster.on_host(placement[0], [&] {
    // Rank 0 opens its listeners just after its local socket.
    await([] { return contains(read_file("/proc/thread-self/net/unix"), {"@shoal-"}); });
    sleep_for(100ms);
    eventually([&] { return listened_addresses().size() >= expected.size(); }, 10s);
    EXPECT_EQ(listened_addresses(), expected);
  });
  seen.arrive();
  job.finish();
}

Communicator join_by_launcher(const Job::Self& /*self*/) { return init(); }

TEST(Listening, IsOnlyAtTheChosenAddress) {
  Cluster::with({.hosts = 2, .networks = 2}, [](const Cluster& cluster) {
    const AddressSet first = {cluster.address(0, 0)};
    expect_listeners(cluster, {0, 1}, first, join_by_launcher);
    expect_listeners(cluster, {0, 1}, first, [](auto& self) { return self.join(); });
    Folder store;
    expect_listeners(cluster, {0, 1, 1}, first,
                     [&](auto& self) { return init(store, self.rank, self.size); });
    setenv("SHOAL_SOCKET_IFNAME", "eth1", 1);
    expect_listeners(cluster, {0, 1}, {cluster.address(0, 1)},
                     [](auto& self) { return self.join(); });
  });
}

TEST(Listening, IsNowhereIfTheRanksCanLearnThatTheyShareAHost) {
  Cluster::with({.hosts = 1}, [](const Cluster& cluster) {
    // Nor is a home folder needed.
    setenv("HOME", "/proc/absent", 1);
    Folder store;
    expect_listeners(cluster, {0, 0, 0}, {},
                     [&](auto& self) { return init(store, self.rank, self.size); });
    expect_listeners(cluster, {0, 0}, {cluster.address(0)}, join_by_launcher);
    set_variable("LOCAL_WORLD_SIZE", 2);
    expect_listeners(cluster, {0, 0}, {}, join_by_launcher);
    expect_listeners(cluster, {0, 0}, {}, [](auto& self) { return self.join(); });
    unsetenv("LOCAL_WORLD_SIZE");
    setenv("SHOAL_SOCKET_IFNAME", "lo", 1);
    expect_listeners(cluster, {0, 0}, {}, join_by_launcher);
    expect_listeners(cluster, {0, 0}, {}, [](auto& self) { return self.join(); });
  });
}

TEST(Listening, FollowsAnAllGatherOnlyIfThatShowsAnotherHost) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    for (const int other_host : {0, 1}) {
      Folder store;
      const auto rank = [&](const Job::Self& self) {
        int rounds = 0;
        const auto all_gather = [&](std::span<const std::byte> own, std::span<std::byte> all) {
          store.set(text(++rounds, self.rank),
                    {reinterpret_cast<const char*>(own.data()), own.size()});
          const std::string both = store.get(text(rounds, 0)) + store.get(text(rounds, 1));
          std::memcpy(all.data(), both.data(), both.size());
          if (self.rank == 0 || other_host != 0) return;
          sleep_for(100ms);
          EXPECT_EQ(listened_addresses(), AddressSet());
        };
        check_briefly(init(all_gather, self.rank, 2));
        EXPECT_EQ(rounds, 1 + other_host);
      };
      cluster.launch({0, other_host}, rank).finish();
    }
  });
}

TEST(Listening, WidensIfRanksThatSeemedLocalStayAway) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    const auto rank = [](const Job::Self& self) {
      set_variable("LOCAL_WORLD_SIZE", 1);
      if (self.rank == 0) setenv("MASTER_ADDR", "localhost", 1);
      check_briefly(init());
      // As if each belonged to a launch of two ranks in its own host.
      set_variable("LOCAL_WORLD_SIZE", 2);
      check_briefly(self.join({.start_timeout = 3s}));
    };
    cluster.launch({0, 1}, rank).finish();
  });
}

TEST(TwoJobs, OnTheSameHostsWithOnePortAndDifferentAddressesNeverMeet) {
  Cluster::with({.hosts = 2, .networks = 2}, [](const Cluster& cluster) {
    // The second job's rank 0 is in the other host, and then at the first host's other address.
    for (const int second : {1, 0}) {
      const auto rank = [&](const Job::Self& self) {
        const int job = self.rank / 2;
        set_variable("RANK", self.rank % 2);
        set_variable("WORLD_SIZE", 2);
        if (job == 1) setenv("MASTER_ADDR", cluster.address(second, 1 - second).c_str(), 1);
        if (self.rank == 1 || self.rank == 2) sleep_for(200ms);
        std::array<int, 2> processes{};
        init().all_gather(std::array{self.rank}, processes);
        EXPECT_EQ(processes, (std::array{2 * job, 2 * job + 1}));
      };
      cluster.launch({0, 1, second, 1 - second}, rank).finish();
    }
  });
}

TEST(Secrets, NeverCrossTheNetwork) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    const Folder home;
    setenv("HOME", home.path("").c_str(), 1);
    const int tap = checked(socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, htons(ETH_P_ALL)), "tap");
    const std::string token = "correct horse battery staple";
    for (const bool has_token : {false, true}) {
      if (has_token) setenv("SHOAL_TOKEN", token.c_str(), 1);
      cluster.run({0, 1}, [](const Communicator& world) { world.barrier(); });
      std::string traffic;
      std::array<char, 2000> frame{};
      for (ssize_t bytes = 0; (bytes = read(tap, frame.data(), frame.size())) > 0;)
        traffic.append(frame.data(), bytes);
      ASSERT_NE(traffic.find("shoaljob"), traffic.npos);
      const std::string file = read_file(home.path(".shoal/secret"));
      ASSERT_GT(file.size(), 64U);
      EXPECT_EQ(traffic.find(has_token ? token : file.substr(file.size() - 20, 16)), traffic.npos);
    }
  });
}

TEST(Secrets, HostsThatShareNoneAreToldHowToAndThenStart) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    const std::array<Folder, 2> homes;
    const auto start = [&](const Job::Self& self) {
      setenv("HOME", homes.at(self.rank).path("").c_str(), 1);
      init().barrier();
    };
    const auto refused = [&](const Job::Self& self) {
      EXPECT_TRUE(throws([&] { start(self); }, ErrorCode::mismatch,
                         {"rank 1", "~/.shoal/secret", "scp", "SHOAL_TOKEN"}));
    };
    cluster.launch({0, 1}, refused).finish();
    ASSERT_TRUE(
        write_file(homes[1].path(".shoal/secret"), read_file(homes[0].path(".shoal/secret"))));
    cluster.launch({0, 1}, start).finish();
  });
}

TEST(Secrets, AnotherUsersRankStaysOutAndDoesNotEndTheStart) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    const std::array<Folder, 2> homes;
    const Latch rejected;
    const auto rank = [&](const Job::Self& self) {
      setenv("HOME", homes.at(self.rank / 2).path("").c_str(), 1);
      set_variable("RANK", std::min(self.rank, 1));
      set_variable("WORLD_SIZE", 2);
      if (self.rank == 1) rejected.wait();
      if (self.rank < 2) return check_briefly(init());
      EXPECT_TRUE(throws([] { init(); }, ErrorCode::mismatch, {"secret"}));
      rejected.arrive();
    };
    cluster.launch({0, 1, 2}, rank).finish();
  });
}

TEST(Launchers, TorchrunsAgentsMayCountRestartsDifferently) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    const auto rank = [](const Job::Self& self) {
      set_variable("LOCAL_WORLD_SIZE", 1);
      setenv("TORCHELASTIC_RUN_ID", "job", 1);
      set_variable("TORCHELASTIC_RESTART_COUNT", self.rank);
      check_briefly(init());
    };
    cluster.launch({0, 1}, rank).finish();
  });
}

TEST(Launchers, SrunWithPmi2SpansHosts) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    const auto rank = [](const Job::Self& self) {
      for (const char* name : {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}) unsetenv(name);
      // Its other end would belong to the node's own step daemon.
      std::array<int, 2> pmi{};
      checked(socketpair(AF_UNIX, SOCK_STREAM, 0, pmi.data()), "socketpair");
      set_variable("PMI_FD", pmi[0]);
      for (const char* name : {"PMI_RANK", "SLURM_PROCID"}) set_variable(name, self.rank);
      for (const char* name : {"PMI_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"})
        set_variable(name, 2);
      set_variable("SLURM_JOB_ID", 7);
      set_variable("SLURM_STEP_ID", 0);
      setenv("SLURM_STEP_NODELIST", "10.0.0.[1-2]", 1);
      check_briefly(init());
    };
    cluster.launch({0, 1}, rank).finish();
  });
}

TEST(Addresses, APrivateCableBetweenTwoOfThreeHostsIsPassedOver) {
  Cluster::with({.hosts = 3, .networks = 2}, [](const Cluster& cluster) {
    // Network 0 is the cable. With nothing that names a network, rank 1 arrives by it.
    cluster.on_host(2, [] { configure("ip", "link delete eth0"); });
    setenv("SHOAL_LOG", "info", 1);
    for (const bool named : {true, false}) {
      Folder store;
      Job job = cluster.launch({0, 1, 2}, [&](const Job::Self& self) {
        named ? setenv("MASTER_ADDR", cluster.address(0, 1).c_str(), 1) : unsetenv("MASTER_ADDR");
        check_briefly(init(store, self.rank, self.size));
        check_briefly(self.join());
      });
      job.finish();
      for (int rank = 0; rank < 3; ++rank) {
        EXPECT_TRUE(contains(job.log(rank), {"listens at " + cluster.address(rank, 1)}));
        EXPECT_FALSE(contains(job.log(rank), {"listens at " + cluster.address(rank, 0)}));
      }
    }
  });
}

}  // namespace
}  // namespace shoal::test
