// Starting a job on several hosts: addresses, names, launchers and mistakes.
#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>

#include "hosts/cluster.hpp"

namespace shoal::test {
namespace {

// Rank 0 is not in the first host, and shares its host with a rank that is not next to it.
void check_start(const Cluster& cluster,
                 const std::function<Communicator(const Job::Self&)>& join) {
  const auto rank = [&](const Job::Self& self) {
    const Communicator world = join(self);
    EXPECT_EQ(world.rank(), self.rank);
    EXPECT_EQ(world.size(), self.size);
    check_briefly(world);
  };
  cluster.launch({1, 0, 1, 0}, rank).finish();
}

void forget_launcher() {
  for (const char* name : {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}) unsetenv(name);
}

void check_every_start(const Cluster& cluster) {
  check_start(cluster, [](const Job::Self& /*self*/) { return init(); });
  check_start(cluster, [](const Job::Self& self) {
    forget_launcher();
    return self.join();
  });
  Folder folder;
  check_start(cluster, [&](const Job::Self& self) {
    forget_launcher();
    return init(folder, self.rank, self.size);
  });
  const auto server = [&](int host) {
    return text(R"({"server_id": "s)", host, R"(", "host_ip": ")", cluster.address(host),
                R"(", "device": [{"device_id": "0", "rank_id": ")", 1 - host,
                R"("}, {"device_id": "1", "rank_id": ")", 3 - host, R"("}]})");
  };
  const std::string table = folder.path("ranks.json");
  ASSERT_TRUE(write_file(
      table, text(R"({"status": "completed", "version": "1.0", )",
                  R"("server_count": "2", "server_list": [)", server(0), ", ", server(1), "]}")));
  check_start(cluster, [&](const Job::Self& self) {
    forget_launcher();
    return init_from_rank_table(table, self.rank);
  });
}

TEST(Addresses, EveryWayOfStartingWorksOverIpv4) { Cluster::with({.hosts = 2}, check_every_start); }

TEST(Addresses, EveryWayOfStartingWorksWithOnlyIpv6) {
  Cluster::with({.hosts = 2, .ipv6 = true}, check_every_start);
}

TEST(Addresses, ADecoyBridgeIsPassedOverAndTheChoiceIsLogged) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    for (const int host : {0, 1}) {
      // The same addresses in every host, listed both before and after the real one.
      cluster.on_host(host, [&] {
        configure("ip",
                  "link add name docker0 up type bridge\n"
                  "address add 172.17.0.1/16 dev docker0\n"
                  "link add name port0 up master docker0 type veth peer name port1\n"
                  "link set dev port1 up\n"
                  "address add 192.168.7.1/24 dev lo");
      });
    }
    check_every_start(cluster);

    setenv("SHOAL_LOG", "info", 1);
    Job job = cluster.launch({0, 1}, [](const Job::Self& /*self*/) { check_briefly(init()); });
    job.finish();
    for (const int rank : {0, 1}) {
      EXPECT_TRUE(contains(job.log(rank), {cluster.address(rank), "eth0"}));
    }
  });
}

TEST(Addresses, ARankWithAnotherTokenStaysOutAndIsListedAsMissing) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    const auto rank = [](const Job::Self& self) {
      setenv("SHOAL_TOKEN", self.rank == 2 ? "theirs" : "ours", 1);
      EXPECT_TRUE(throws([] { init({.timeout = 1s}); }, ErrorCode::timeout,
                         {self.rank == 2 ? "rank 0" : "rank 2"}));
    };
    cluster.launch({0, 1, 2}, rank).finish();
  });
}

TEST(Addresses, AnInterfaceSettingThatMatchesNothingListsTheInterfaces) {
  Cluster::with({.hosts = 2, .networks = 2}, [](const Cluster& cluster) {
    const auto rank = [](const Job::Self& /*self*/) {
      for (const auto& [name, value] :
           {std::pair("SHOAL_SOCKET_IFNAME", "ib7"), std::pair("SHOAL_BANDWIDTH", "ib7=1Gbit")}) {
        setenv(name, value, 1);
        EXPECT_TRUE(
            throws([] { init(); }, ErrorCode::invalid_argument, {name, "ib7", "eth0", "eth1"}));
        unsetenv(name);
      }
    };
    cluster.launch({0, 1}, rank).finish();
  });
}

TEST(Addresses, AJobInOneHostListensOnNoPortOnceJoined) {
  Cluster::with({.hosts = 1}, [](const Cluster& cluster) {
    Folder store;
    const auto rank = [&](const Job::Self& self) {
      for (int way = 0; way < 3; ++way) {
        const Communicator world = way == 0   ? init()
                                   : way == 1 ? self.join()
                                              : init(store, self.rank, self.size);
        world.barrier();
        EXPECT_EQ(listening_ports(), std::vector<int>()) << "way " << way;
        world.barrier();
      }
    };
    cluster.launch({0, 0, 0}, rank).finish();
  });
}

void replace_file(const std::string& path, const std::string& draft, const std::string& contents) {
  checked(write_file(draft, contents) ? 0 : -1, "write a file");
  checked(mount(draft.c_str(), path.c_str(), nullptr, MS_BIND, nullptr), "mount a file");
}

TEST(Addresses, AHostsOwnNameMayResolveToLoopbackOrNotAtAll) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    setenv("SHOAL_LOG", "info", 1);
    const Placement placement = {0, 1, 0, 1};
    for (const bool resolves : {true, false}) {
      const Folder folder;
      Job job = cluster.launch(placement, [&](const Job::Self& self) {
        if (!unshare_mounts() || unshare(CLONE_NEWUTS) != 0)
          GTEST_SKIP() << "this needs more namespaces";
        const int host = placement[self.rank];
        const std::string name = text("node", host);
        checked(sethostname(name.data(), name.size()), "sethostname");
        replace_file("/etc/nsswitch.conf", folder.path(text("order", self.rank)), "hosts: files\n");
        replace_file("/etc/hosts", folder.path(text("hosts", self.rank)),
                     text(resolves ? "127.0.1.1 " + name : "", "\n", cluster.address(1 - host),
                          " node", 1 - host, "\n"));
        setenv("MASTER_ADDR", "node0", 1);
        check_briefly(init());
        // Either of the two ranks in the first host may have been given its address instead.
        for (const int other : {0, 2}) {
          if (!resolves) break;
          setenv("MASTER_ADDR", self.rank == other ? cluster.address(0).c_str() : "node0", 1);
          check_briefly(init());
        }
      });
      job.finish();
      for (int rank = 0; rank < 4 && !testing::Test::IsSkipped(); ++rank) {
        EXPECT_TRUE(contains(job.log(rank), {"listens at " + cluster.address(placement[rank])}));
      }
    }
  });
}

TEST(Addresses, TwoRootInfosMayWaitThoughTheSettingNamesOnePort) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    set_variable("SHOAL_PORT", 4000);
    const auto roots = make_shared_across_fork<std::array<RootInfo, 2>>();
    const Latch made;
    const auto rank = [&](const Job::Self& self) {
      if (self.rank == 0) {
        *roots = {make_root_info(), make_root_info()};
        made.arrive();
      }
      made.wait();
      for (const RootInfo& root : *roots) check_briefly(init(root, self.rank, self.size));
    };
    cluster.launch({0, 1}, rank).finish();
  });
}

// Rank 0 comes last, so the other first tries the network.
void check_late_rank_0(const Cluster& cluster, const std::string& master) {
  const auto rank = [&](const Job::Self& self) {
    setenv("MASTER_ADDR", master.c_str(), 1);
    if (self.rank == 0) sleep_for(100ms);
    check_briefly(init({.timeout = 10s}));
  };
  cluster.launch({0, 0}, rank).finish();
}

TEST(Addresses, AJobInOneHostNeedsNeitherARouteNorTheBootstrapPort) {
  Cluster::with({.hosts = 1}, [](const Cluster& cluster) {
    check_late_rank_0(cluster, "10.9.9.9");
    cluster.on_host(0, [] {
      // Another service, which never answers.
      const int service = checked(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
      sockaddr_in address{AF_INET, htons(master_port + 1), {}, {}};
      checked(bind(service, reinterpret_cast<sockaddr*>(&address), sizeof address), "bind");
      checked(listen(service, 4), "listen");
    });
    check_late_rank_0(cluster, cluster.address(0));
  });
}

// Each process claims a rank and a size.
void check_refused(const Placement& placement, const std::vector<std::array<int, 2>>& claims,
                   Words words) {
  Cluster::with({.hosts = 3}, [&](const Cluster& cluster) {
    const Latch arrived;
    const auto rank = [&](const Job::Self& self) {
      set_variable("RANK", claims[self.rank][0]);
      set_variable("WORLD_SIZE", claims[self.rank][1]);
      arrived.arrive();
      EXPECT_TRUE(throws([] { init({.timeout = 10s}); }, ErrorCode::mismatch, words));
      EXPECT_LT(arrived.seconds_since_last_arrival(), 3);
    };
    cluster.launch(placement, rank).finish();
  });
}

TEST(RemoteJoining, NamesADuplicateRankOrAnotherWorldSizeAtOnce) {
  check_refused({0, 1, 2}, {{0, 3}, {1, 3}, {1, 3}}, {"duplicate", "rank 1"});
  check_refused({0, 1}, {{0, 2}, {1, 3}}, {"world size 2", "world size 3"});
}

TEST(RemoteJoining, NamesADuplicateWhenEveryHostCountsFromZero) {
  check_refused({0, 1}, {{0, 2}, {0, 2}}, {"duplicate", "rank 0"});
  // Both ranks are there twice, and whichever is found first is named.
  check_refused({0, 0, 1, 1}, {{0, 4}, {1, 4}, {0, 4}, {1, 4}}, {"duplicate", "to be rank"});
}

TEST(RemoteJoining, RankZeroIsNotItsOwnDuplicateBehindAnAddressThatItDoesNotOwn) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    // As address translation would, this delivers what no interface lists.
    cluster.on_host(0, [] { configure("ip", "route add local 10.0.0.99 dev eth0"); });
    const auto rank = [&](const Job::Self& self) {
      if (self.rank == 0) setenv("MASTER_ADDR", "10.0.0.99", 1);
      if (self.rank == 1) sleep_for(800ms);
      check_briefly(init());
    };
    cluster.launch({0, 1}, rank).finish();
  });
}

// Two ranks in each of $HOSTS. The launcher reaches the second host by $AGENT, in place of ssh.
void check_mpirun(const std::string& program, const std::string& arguments) {
  if (!on_path(program)) GTEST_SKIP() << program << " is not installed";
  Cluster::with({.hosts = 2}, [&](const Cluster& cluster) {
    const Folder folder;
    const std::string agent = folder.path("agent");
    // MPI tells hosts apart by name.
    ASSERT_TRUE(
        write_file(agent, text("#!/bin/sh\n", R"(while [ "${1#-}" != "$1" ]; do shift; done)",
                               "\nshift\nexec nsenter --net=", cluster.path_of(1),
                               R"( unshare --uts sh -c "hostname second; $*")", "\n")));
    checked(chmod(agent.c_str(), 0700), "chmod");
    setenv("AGENT", agent.c_str(), 1);
    setenv("TMPDIR", folder.path("").c_str(), 1);
    setenv("HOSTS", text(cluster.address(0), ":2,", cluster.address(1), ":2").c_str(), 1);
    setenv("MASTER_ADDR", cluster.address(0).c_str(), 1);
    setenv("SHOAL_LOG", "info", 1);
    cluster.on_host(0, [&] {
      const Outcome outcome = run_program(
          {"sh", "-c", text(program, " ", arguments, " -n 4 \"$0\" 10"), LAUNCHED_RANK});
      EXPECT_EQ(outcome.status, 0) << outcome.output;
      for (int rank = 0; rank < 4; ++rank) {
        EXPECT_TRUE(contains(outcome.output,
                             {rank_name(rank) + " has 10 11 12 13.",
                              rank_name(rank) + " listens at " + cluster.address(rank / 2)}));
      }
    });
  });
}

TEST(Launchers, OpenMpisMpirunSpansHosts) {
  check_mpirun("mpirun.openmpi",
               "--allow-run-as-root --oversubscribe --bind-to none --mca plm_rsh_agent $AGENT "
               "--host $HOSTS -x MASTER_ADDR -x SHOAL_LOG");
}

TEST(Launchers, MpichsMpirunSpansHosts) {
  check_mpirun("mpirun.mpich", "-iface eth0 -launcher ssh -launcher-exec $AGENT -hosts $HOSTS");
}

}  // namespace
}  // namespace shoal::test
