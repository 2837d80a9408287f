// Machines that are small, crowded, strange or noisy.
#include <pthread.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <thread>

#include "support/checks.hpp"

namespace shoal::test {
namespace {

constexpr const char* no_namespaces = "this process may not make namespaces";

void work(const Communicator& world) {
  check_works(world);
  run_case(world, {.count = mib, .memory = Memory::mixed});
}

void start_from_launcher_variables(int size, int port) {
  Job(size, [&](auto& self) {
    set_launcher_variables(self.rank, size, port);
    check_works(init());
  }).finish();
}

TEST(Machine, ATinyFullOrReadOnlyDevShmDoesNotMatter) {
  isolated([] {
    if (!unshare_mounts() || mount("none", "/dev/shm", "tmpfs", 0, "size=1m") != 0) {
      GTEST_SKIP() << no_namespaces;
    }
    on_processes(3, work);
    EXPECT_FALSE(write_file("/dev/shm/filler", std::string(2 * mib, 'x')));
    on_processes(3, work);
    checked(mount("none", "/dev/shm", "tmpfs", MS_REMOUNT | MS_RDONLY, "size=1m"), "remount");
    on_processes(3, work);
  });
}

TEST(Machine, KillingAllRanksAtAnyMomentLeavesNoFileAndAllowsARelaunch) {
  isolated([] {
    if (!unshare_mounts()) GTEST_SKIP() << no_namespaces;
    const std::array folders = {"/dev/shm", "/tmp", "/run"};
    for (const char* folder : folders) checked(mount("none", folder, "tmpfs", 0, ""), folder);
    checked(chdir("/tmp"), "chdir");
    unsetenv("TMPDIR");
    const int port = Port().number();
    for (int moment = 0; moment < 16; ++moment) {
      {
        const Job doomed(4, [&](auto& self) {
          set_launcher_variables(self.rank, 4, port);
          throws(
              [] {
                for (const Communicator world = init();;) work(world);
              },
              std::nullopt);
        });
        sleep_for(1us * (mix(moment) % (100 << moment % 10)));
      }
      for (const char* folder : folders) EXPECT_TRUE(list_folder(folder).empty()) << folder;
      start_from_launcher_variables(4, port);
    }
  });
}

// Ranks that spin against each other burn a time slice, several milliseconds, in each call.
// Processor time shows that whatever else the machine is doing.
void expect_no_collapse(const Communicator& world) {
  constexpr int calls = 1000;
  const Trial trial({.count = 16}, world);
  const double before = cpu_seconds();
  for (int call = 0; call < calls; ++call) trial.start(world);
  EXPECT_LT((cpu_seconds() - before) / calls, 300e-6);
  trial.check();
}

TEST(Machine, EightRanksOnOneOrTwoCoresDoNotCollapse) {
  isolated([] {
    cpu_set_t cores;
    checked(sched_getaffinity(0, sizeof cores, &cores), "sched_getaffinity");
    for (const int count : {2, 1}) {
      for (int core = 0; CPU_COUNT(&cores) > count; ++core) CPU_CLR(core, &cores);
      checked(sched_setaffinity(0, sizeof cores, &cores), "sched_setaffinity");
      on_processes(8, expect_no_collapse);
      on_threads(2, expect_no_collapse);
    }
  });
}

TEST(Machine, RanksUnderACpuQuotaDoNotCollapse) {
  const bool version_1 = !read_file("/sys/fs/cgroup/cpu/cpu.cfs_period_us").empty();
  const std::string group = std::string(version_1 ? "/sys/fs/cgroup/cpu" : "/sys/fs/cgroup") +
                            "/shoal-test-" + std::to_string(getpid());
  if (mkdir(group.c_str(), 0755) != 0) GTEST_SKIP() << "this process may not make a control group";
  isolated([&] {
    const std::string quota = group + (version_1 ? "/cpu.cfs_quota_us" : "/cpu.max");
    if (read_file(quota).empty() || !write_file(quota, "50000") ||
        !write_file(group + "/cgroup.procs", std::to_string(getpid()))) {
      GTEST_SKIP() << "this process may not set a CPU quota";
    }
    for (const int size : {2, 8}) on_processes(size, expect_no_collapse);
  });
  EXPECT_TRUE(eventually([&] { return rmdir(group.c_str()) == 0; }, 5s));
}

TEST(Machine, ARankThatWaitsForSecondsUsesUnderTwoPercentOfACore) { on_processes(4, check_idle); }

struct ResourceUsage {
  std::size_t descriptors = test::descriptors(getpid()).size();
  std::size_t threads = proc_field("/proc/self/status", "Threads");
  std::size_t shared = shared_bytes({getpid()});
  std::size_t heap = proc_field("/proc/self/status", "RssAnon") * kib;
};

ResourceUsage warmed_up(const Communicator& world) {
  set_limit(RLIMIT_NOFILE, 256);
  run_case(world.subgroup({0, 1, 2, 3}), {});
  world.async().barrier().wait();
  ResourceUsage usage;
  // Connections are made on first need, and a busy pair adds two for small messages.
  if (over_network()) usage.descriptors += 3 * 4;
  return usage;
}

// Each process sees the shared memory of all four ranks, and each rank may keep 4 MiB cached.
void expect_returned(const ResourceUsage& before) {
  EXPECT_TRUE(
      eventually([&] { return ResourceUsage().shared <= before.shared + 4 * (4 * mib); }, 3s))
      << ResourceUsage().shared;
  // The thread that returns the memory may have a file of the C library's open for a moment.
  EXPECT_TRUE(eventually([&] { return ResourceUsage().descriptors <= before.descriptors; }, 1s));
  EXPECT_LE(ResourceUsage().threads, before.threads);
}

TEST(Machine, FiveHundredLiveGroupsNeedNoDescriptorsOrThreadsAndLittleMemory) {
  on_processes(4, [](auto& world) {
    const ResourceUsage before = warmed_up(world);
    std::vector<Communicator> groups;
    for (int index = 0; index < 500; ++index) {
      groups.push_back(world.subgroup({0, 1, 2, 3}));
      // Enough calls to go round every ring.
      for (int call = 0; call < 20; ++call) run_case(groups.back(), {.count = call * 13U});
    }
    const ResourceUsage during;
    EXPECT_LE(during.descriptors, before.descriptors);
    EXPECT_LE(during.threads, before.threads);
    EXPECT_GT(during.shared, before.shared);
    const std::size_t own = (during.shared - before.shared) / 4 + during.heap - before.heap;
    EXPECT_LE(own / 500 / 3, 64 * kib);
    world.barrier();
    groups.clear();
    expect_returned(before);
    world.barrier();
  });
}

TEST(Machine, FiveThousandGroupsMadeAndDestroyedLeaveNothing) {
  on_processes(4, [](auto& world) {
    const ResourceUsage before = warmed_up(world);
    for (std::uint64_t id = 0; id < 5000; ++id) {
      run_case(world.subgroup({3, 2, 1, 0}, {.id = id}), {.count = id % 100 == 0 ? 100'000U : 10U});
    }
    expect_returned(before);
    // A network also keeps spare buffers, and how the last thousand groups ended.
    EXPECT_LE(ResourceUsage().heap, before.heap + (over_network() ? 8 : 4) * mib);
    world.barrier();
  });
}

TEST(Machine, JobsThatHaveEndedLeaveNothing) {
  isolated([] {
    const auto job = [] { on_threads(4, [](auto& world) { world.async().barrier().wait(); }); };
    job();
    const ResourceUsage before;
    for (int again = 0; again < 50; ++again) job();
    eventually([&] { return ResourceUsage().threads <= before.threads; }, 2s);
    expect_returned(before);
  });
}

TEST(Machine, TheAllocatorReturnsFreedMemory) {
  isolated([] {
    const ResourceUsage before;
    {
      const Vector<std::uint8_t> block(64 * mib, 1);
      EXPECT_GE(ResourceUsage().shared, 64 * mib);
    }
    EXPECT_TRUE(eventually([&] { return ResourceUsage().shared <= before.shared + 16 * mib; }, 3s));
  });
}

TEST(Machine, ARealLimitIsAClearError) {
  isolated([] {
    EXPECT_TRUE(throws([] { allocate(std::size_t{1} << 60); }, ErrorCode::system));
    EXPECT_TRUE(throws([] { allocate(~std::size_t{0}); }, ErrorCode::system));
  });
  // Each limit is reached at another point of the start.
  for (int limit = 64; limit < 80; ++limit) {
    isolated([&] {
      set_limit(RLIMIT_NOFILE, limit);
      std::vector<std::vector<Communicator>> jobs;
      const auto exhaust = [&] {
        while (jobs.size() < 96) jobs.push_back(init_all(2));
      };
      EXPECT_TRUE(throws(exhaust, ErrorCode::system, {"Too many open files"})) << limit;
      jobs.clear();
      on_threads(2, check_works);
    });
  }
}

TEST(Machine, ARankWithNoDescriptorToSpareStillLeavesAGroup) {
  const Latch met;
  Job(2, [&](auto& self) {
    setenv("SHOAL_TRANSPORT", "tcp", 1);
    const Communicator world = self.join({.timeout = 3s});
    std::optional<Communicator> pair = world.subgroup({0, 1});
    if (self.rank == 0) {
      rlimit before{};
      getrlimit(RLIMIT_NOFILE, &before);
      set_limit(RLIMIT_NOFILE, 3);
      met.arrive();
      met.wait(2);
      pair.reset();
      set_limit(RLIMIT_NOFILE, before.rlim_cur);
      met.wait(3);
    } else {
      met.wait();
      // It dials rank 0, which cannot accept.
      const Handle barrier = pair->async().barrier();
      met.arrive();
      EXPECT_TRUE(throws([&] { barrier.wait(); }, ErrorCode::peer_left, {"rank 0"}));
      met.arrive();
    }
  }).finish();
}

TEST(Machine, ARankWithNoDescriptorToSpareStillTellsThoseConnectedWhyItFailed) {
  const Latch met;
  Job(3, [&](auto& self) {
    setenv("SHOAL_TRANSPORT", "tcp", 1);
    const Communicator world = self.join({.timeout = 3s});
    std::array word{0};
    if (self.rank == 0) {
      world.recv(word, 2);
      set_limit(RLIMIT_NOFILE, 3);
      met.arrive();
      EXPECT_TRUE(throws([&] { world.recv(word, 2); }, ErrorCode::system, {"open files"}));
    } else if (self.rank == 1) {
      met.wait();
      // It dials rank 0, which cannot accept.
      world.async().send(word, 0);
    } else {
      world.send(word, 0);
      EXPECT_TRUE(
          throws([&] { world.recv(word, 0); }, ErrorCode::system, {"rank 0", "open files"}));
      met.arrive();
    }
    met.wait(2);
  }).finish();
}

// Unwinding from inside a call would leave the group pointing at the thread's stack.
TEST(Machine, ACancelledThreadFinishesItsCallThoughItWaitsForAPeersCallLog) {
  const Latch over;
  Job(3, [&](auto& self) {
    setenv("SHOAL_TRANSPORT", "tcp", 1);
    const Communicator world = self.join({.timeout = 10s});
    // Nothing passes between ranks 1 and 2 in the call in which they differ.
    std::vector<int> data(self.rank);
    if (self.rank != 0) world.reduce(data, data, 0);
    std::array word = {0};
    if (self.rank == 2) world.broadcast(word, 2);
    if (self.rank != 1) return over.wait();
    bool returned = false;
    std::thread([&] {
      pthread_cancel(pthread_self());
      try {
        world.broadcast(word, 2);
      } catch (const Error& error) {
        returned = error.code() == ErrorCode::mismatch;
      }
      pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
    }).join();
    over.arrive();
    EXPECT_TRUE(returned);
  }).finish();
}

TEST(Machine, AForkedChildGetsAnErrorAndItsParentIsUnharmed) {
  Job(2, [](auto& self) {
    std::optional<Communicator> world = self.join();
    const Trial trial({.count = 100'000}, *world);
    const Communicator other = world->subgroup({0, 1});
    Handle pending = trial.start(world->async());
    if (self.rank == 0) {
      isolated([&] {
        EXPECT_TRUE(throws([&] { world->barrier(); }, ErrorCode::forked, {"fork"}));
        EXPECT_TRUE(throws([&] { world->async().barrier(); }, ErrorCode::forked));
        EXPECT_TRUE(throws([&] { world->subgroup({0}); }, ErrorCode::forked));
        EXPECT_TRUE(throws([&] { world->shrink(); }, ErrorCode::forked));
        throws([&] { pending.wait(); }, ErrorCode::forked);
        throws([&] { world->abort(); }, ErrorCode::forked);
        pending = {};
        world.reset();
        // The child may have a job of its own, except through UCX.
        if (!over_ucx()) on_threads(2, check_works);
      });
    }
    pending.wait();
    trial.check();
    work(*world);
    work(other);
  }).finish();
}

TEST(Machine, FiveJobsStartAtOnceWithoutCrossTalk) {
  in_parallel(5, [](int job) {
    const std::string tens = std::to_string(job + 1);
    const Outcome outcome =
        run_program({SHOAL_COMMAND, "run", "-n", "2", LAUNCHED_RANK, tens + "0"});
    EXPECT_EQ(outcome.status, 0);
    const std::string values = " has " + tens + "0 " + tens + "1.";
    EXPECT_TRUE(contains(outcome.output, {"rank 0" + values, "rank 1" + values}));
  });
}

TEST(Machine, RanksInSeparatePidNamespacesShareMemoryAndSeeADeath) {
  const Latch refused;
  const Latch tried;
  Job(3, [&](auto& self) {
    if (unshare(CLONE_NEWPID) != 0) refused.arrive();
    tried.arrive();
    tried.wait(3);
    if (refused.arrivals() > 0) GTEST_SKIP() << no_namespaces;
    // Every rank is process 1.
    isolated([&] {
      const Communicator world = self.join();
      work(world);
      tried.arrive();
      tried.wait(6);
      if (self.rank == 1) _exit(0);
      EXPECT_TRUE(throws([&] { world.barrier(); }, ErrorCode::peer_died, {"rank 1 died"}));
    });
  }).finish();
}

TEST(Machine, RanksInUnconnectedNetworkNamespacesGetAClearError) {
  Job(2, [](auto& self) {
    const bool apart = unshare(CLONE_NEWNET) == 0;
    self.root_info();
    if (!apart) GTEST_SKIP() << no_namespaces;
    EXPECT_TRUE(throws([&] { self.join({.timeout = 300ms}); }, std::nullopt,
                       {self.rank == 0 ? "rank 1" : "network namespace"}));
  }).finish();
}

TEST(Machine, OneHostNeedsNoNetworkAndNoHostNameThatResolves) {
  isolated([] {
    const std::string name = "no-such-host.invalid";
    if (unshare(CLONE_NEWNET | CLONE_NEWUTS) != 0) GTEST_SKIP() << no_namespaces;
    checked(sethostname(name.data(), name.size()), "sethostname");
    start_from_launcher_variables(3, 29500);
    on_processes(3, check_works);
  });
}

struct Listener {
  int type = 0;
  std::string name;
};

// The abstract socket on which the process waits for ranks, if there is one yet.
std::optional<Listener> listener_of(pid_t pid) {
  const std::vector<std::string> held = descriptors(pid);
  std::istringstream table(read_file("/proc/net/unix"));
  for (std::string line; std::getline(table, line);) {
    std::istringstream fields(line);
    std::string skipped;
    std::string flags;
    std::string inode;
    Listener found;
    fields >> skipped >> skipped >> skipped >> flags >> found.type >> skipped >> inode >>
        found.name;
    if (flags == "00010000" && found.name.starts_with("@shoal-") &&
        std::count(held.begin(), held.end(), "socket:[" + inode + "]") > 0) {
      return found;
    }
  }
  return std::nullopt;
}

int connect_and_send(const Listener& listener, const std::string& bytes) {
  const int client = checked(socket(AF_UNIX, listener.type | SOCK_CLOEXEC, 0), "socket");
  sockaddr_un address{AF_UNIX, {}};
  listener.name.copy(address.sun_path + 1, sizeof address.sun_path - 1, 1);
  checked(connect(client, reinterpret_cast<sockaddr*>(&address),
                  offsetof(sockaddr_un, sun_path) + listener.name.size()),
          "connect");
  if (!bytes.empty()) send(client, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  return client;
}

TEST(Machine, StrayClientsOfTheListenerAreIgnored) {
  const Latch pestered;
  Job job(3, [&](auto& self) {
    if (self.rank != 0) pestered.wait();
    const Communicator world = self.join();
    EXPECT_LT(pestered.seconds_since_last_arrival(), 2);
    check_works(world);
  });
  std::optional<Listener> listener;
  await([&] { return (listener = listener_of(job.pid(0))).has_value(); });

  std::vector<int> lingering;
  for (const std::size_t length : {0, 1, 7, 64, 300, 4096, 100'000}) {
    std::string junk(length, '\0');
    close(connect_and_send(*listener, junk));
    lingering.push_back(connect_and_send(*listener, std::string(length, '\xff')));
    for (std::size_t index = 0; index < length; ++index)
      junk[index] = static_cast<char>(mix(index));
    lingering.push_back(connect_and_send(*listener, junk));
  }
  pestered.arrive();
  job.finish();
  for (const int client : lingering) close(client);
}

TEST(Machine, OnlyAHolderOfTheTokenJoins) {
  const Port port;
  const Latch turned_away;
  Job(3, [&](auto& self) {
    set_launcher_variables(std::min(self.rank, 1), 2, port.number());
    setenv("SHOAL_TOKEN", self.rank == 2 ? "another job's" : "this job's", 1);
    if (self.rank == 2) {
      EXPECT_TRUE(throws([] { init({.timeout = 300ms}); }, std::nullopt));
      turned_away.arrive();
      return;
    }
    if (self.rank == 1) turned_away.wait();
    check_works(init());
  }).finish();
}

}  // namespace
}  // namespace shoal::test
