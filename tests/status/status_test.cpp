// `shoal status` shows every rank, and names those that hold the others up.
#include <unistd.h>

#include <algorithm>

#include "hosts/cluster.hpp"

namespace shoal::test {
namespace {

std::string json_of(pid_t pid) { return job_status(pid, StatusFormat::json); }

// A wait shows only once it has lasted a while.
testing::AssertionResult soon_shows(pid_t pid, Words words,
                                    StatusFormat format = StatusFormat::json) {
  std::string status;
  eventually([&] { return static_cast<bool>(contains(status = job_status(pid, format), words)); },
             20s);
  return contains(status, words);
}

std::string state(int rank, const char* name) {
  return text(R"({"rank":)", rank, R"(,"state":")", name, '"');
}

// Rank 0 waits for 1 in "A", and rank 1 for 2 in "B". The others wait for `released`.
void wait_in_a_chain(const Communicator& world, const Latch& ready, const Latch& released) {
  world.barrier();
  ready.arrive();
  const int rank = world.rank();
  if (rank >= 2) released.wait();
  if (rank == 1 || rank == 2) run_case(world.subgroup({2, 1}, {.name = "B"}), {});
  if (rank <= 1) run_case(world.subgroup({0, 1}, {.name = "A"}), {});
}

TEST(Status, ShowsWhoWaitsForWhomWhileRanksAreBlockedOrStopped) {
  const Latch ready;
  const Latch released;
  Job job(3, [&](auto& self) {
    const Communicator world = self.join();
    const Communicator group = world.subgroup({0, 1, 2}, {.name = "tp0"});
    run_case(world, {.collective = Collective::all_gather});
    for (int call = 0; call < 4; ++call) group.barrier();
    ready.arrive();
    if (self.rank == 2) released.wait();
    run_case(group, {.count = 1234});
  });
  ready.wait(3);
  const auto shows_all = [](const std::string& status) {
    return contains(status, {"world", "all_gather #1", "tp0", "barrier #4", "all_reduce #5", "1234",
                             "for rank 2"});
  };
  eventually([&] { return static_cast<bool>(shows_all(job_status(job.pid(0)))); }, 5s);
  for (int rank = 0; rank < 3; ++rank) {
    job.stop(rank);
    EXPECT_TRUE(shows_all(job_status(job.pid(rank))));
  }
  const Outcome command = run_program({SHOAL_COMMAND, "status", std::to_string(job.pid(1))});
  EXPECT_EQ(command.status, 0);
  EXPECT_TRUE(shows_all(command.output));

  for (int rank = 0; rank < 3; ++rank) job.resume(rank);
  released.arrive();
  job.finish();
}

TEST(Status, RefusesAProcessThatIsInNoJob) {
  Job idle(1, [](auto& /*self*/) { pause(); });
  const std::string pid = std::to_string(idle.pid(0));
  EXPECT_TRUE(throws([&] { job_status(idle.pid(0)); }, ErrorCode::invalid_argument, {pid}));
  idle.kill(0);
  idle.finish();
  EXPECT_TRUE(throws([&] { job_status(idle.pid(0)); }, ErrorCode::invalid_argument, {pid}));
}

TEST(Status, IsRefusedToAnotherUser) {
  const Latch joined;
  Job job(2, [&](auto& self) {
    const Communicator world = self.join();
    joined.arrive();
    pause();
  });
  joined.wait(2);
  EXPECT_TRUE(contains(job_status(job.pid(0)), {"world"}));
  isolated([&] {
    if (getuid() != 0 || setuid(65534) != 0) GTEST_SKIP() << "only root can become another user";
    EXPECT_TRUE(throws([&] { job_status(job.pid(0)); }, std::nullopt, {"user"}));
  });
}

TEST(Status, FollowsAChainOfWaitsThroughGroups) {
  const Latch ready;
  const Latch released;
  Job job(4, [&](auto& self) { wait_in_a_chain(self.join(), ready, released); });
  ready.wait(4);
  EXPECT_TRUE(soon_shows(
      job.pid(3), {R"("awaited":[2],"deadlock":[])", R"("waits_for":[1])", R"("waits_for":[2])",
                   R"("waited_seconds":{"1":)", R"("waited_seconds":{"2":)"}));
  EXPECT_TRUE(soon_shows(job.pid(0), {"Awaited: rank 2 (process " + std::to_string(job.pid(2))},
                         StatusFormat::text));
  released.arrive();
  job.finish();
}

TEST(Status, NamesACycleOfCollectivesAndReceivesAsADeadlock) {
  const Latch ready;
  Job job(4, [&](auto& self) {
    const Communicator world = self.join();
    ready.arrive();
    std::vector<int> data(1);
    if (self.rank == 0) world.subgroup({0, 1}).barrier();
    if (self.rank == 1) world.subgroup({1, 2}).barrier();
    // Rank 3 only suffers from the deadlock.
    world.recv(data, 0);
  });
  ready.wait(4);
  EXPECT_TRUE(soon_shows(job.pid(0), {R"("awaited":[0,1,2],"deadlock":[0,1,2])"}));
  EXPECT_TRUE(soon_shows(job.pid(0), {"Deadlock: ranks 0-2"}, StatusFormat::text));
}

TEST(Status, TakesAnOpenReceiveForNoWait) {
  const Latch ready;
  Job job(2, [&](auto& self) {
    const Communicator world = self.join();
    std::vector<int> data(1);
    const Handle open = world.async().recv(data, 1 - self.rank);
    ready.arrive();
    if (self.rank == 0) world.barrier();
    pause();
  });
  ready.wait(2);
  sleep_for(300ms);
  EXPECT_TRUE(soon_shows(job.pid(0), {R"("awaited":[1],"deadlock":[])"}));
}

TEST(Status, CountsCallsAndBytes) {
  on_threads(2, [](const Communicator& world) {
    std::vector<float> data(100);
    for (int call = 0; call < 300; ++call) world.all_reduce(data, data);
    world.rank() == 0 ? world.send(data, 1) : world.recv(data, 0);
    if (world.rank() == 0) {
      EXPECT_TRUE(contains(json_of(getpid()), {R"("calls":301,"bytes":120400)"}));
    }
    world.barrier();
  });
}

TEST(Status, KeepsAGroupsNameText) {
  const Communicator world = init_all(1, {.name = "a\"\n\x1b[2J\xff"}).front();
  EXPECT_TRUE(contains(job_status(getpid()), {R"(a"\x0a\x1b[2J\xff)"}));
  EXPECT_TRUE(contains(json_of(getpid()), {R"("a\"\n\u001b[2J\ufffd")"}));
}

TEST(Status, FitsAScreenAt256Ranks) {
  const std::vector<Communicator> worlds = init_all(256);
  std::vector<Communicator> groups;
  std::vector<Handle> calls;
  for (const Communicator& world : worlds) {
    const int first = world.rank() / 2 * 2;
    groups.push_back(world.subgroup({first, first + 1}));
    if (world.rank() != 77) calls.push_back(world.async().barrier());
  }
  EXPECT_TRUE(soon_shows(
      getpid(), {"Awaited: rank 77 ", "ranks 0-76, 78-255: in barrier #1, waiting for rank 77"},
      StatusFormat::text));
  EXPECT_LE(std::ranges::count(job_status(getpid()), '\n'), 24);
  worlds[77].barrier();
  for (const Handle& call : calls) call.wait();
}

TEST(Status, ShowsOtherHostsAndTheirStoppedAndDeadRanks) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    const Latch ready;
    const Latch released;
    Job job = cluster.launch({0, 1, 2, 0, 1, 2},
                             [&](auto& /*self*/) { wait_in_a_chain(init(), ready, released); });
    ready.wait(6);
    job.stop(3);
    job.kill(5);
    const Words chain{R"("awaited":[2])",  R"("waits_for":[1])", R"("waits_for":[2])",
                      state(3, "stopped"), state(4, "running"),  state(5, "died")};
    EXPECT_TRUE(soon_shows(job.pid(3), chain));
    EXPECT_TRUE(soon_shows(job.pid(2), chain));
    // The first rank of its host, so another must answer in its place.
    job.stop(1);
    EXPECT_TRUE(
        soon_shows(job.pid(0), {R"("awaited":[1,2])", state(1, "stopped"), state(4, "running")}));
    job.resume(1);
    job.resume(3);
    released.arrive();
    job.finish();
  });
}

TEST(Status, MarksAHostBehindACutLinkAndLeavesTheJobUnharmed) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    const Latch ready;
    const Latch released;
    Job job = cluster.launch({0, 0, 1}, [&](auto& self) {
      const Communicator world = init();
      world.barrier();
      ready.arrive();
      if (self.rank == 2) released.wait();
      run_case(world, {.floats = Floats::exact});
    });
    ready.wait(3);
    EXPECT_TRUE(soon_shows(job.pid(0), {R"("awaited":[2])", state(2, "running")}));
    Cluster::drop_towards(1);
    EXPECT_TRUE(
        soon_shows(job.pid(0), {R"("awaited":[2])", state(1, "running"), state(2, "silent")}));
    Cluster::restore(1);
    released.arrive();
    job.finish();
  });
}

TEST(Status, AFailedDialForAReportDoesNotEndThePeer) {
  Cluster::with({.hosts = 3}, [](const Cluster& cluster) {
    const Latch ready;
    const Latch released;
    Job job = cluster.launch({0, 1, 2}, [&](auto& /*self*/) {
      const Communicator world = init();
      ready.arrive();
      released.wait();
      run_case(world, {.floats = Floats::exact});
    });
    ready.wait(3);
    // Ranks 1 and 2 have no connection yet.
    const std::string route = " unreachable " + cluster.address(2);
    cluster.on_host(1, [&] { configure("ip", "route add" + route); });
    EXPECT_TRUE(soon_shows(job.pid(1), {state(0, "running"), state(2, "silent")}));
    cluster.on_host(1, [&] { configure("ip", "route del" + route); });
    released.arrive();
    job.finish();
  });
}

}  // namespace
}  // namespace shoal::test
