// Every way of starting a job of processes, and the examples.
#include <algorithm>
#include <array>
#include <cstring>

#include "shoal/interrupt.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {

using Command = std::vector<std::string>;

void check_job(const Communicator& world, int rank, int size) {
  ASSERT_EQ(world.rank(), rank);
  ASSERT_EQ(world.size(), size);
  check_works(world);
  check_works(*world.split(rank % 2));
  if (rank < 2 && size > 1) check_works(world.subgroup({1, 0}));
}

void check_start(int size, const std::function<Communicator(int)>& start) {
  Job(size, [&](auto& self) { check_job(start(self.rank), self.rank, size); }).finish();
}

std::string write_rank_table(const Folder& folder) {
  std::string path = folder.path("ranks.json");
  // A table's contents identify its job, and tests run side by side.
  write_file(path, R"({"version": "1.0", "status": "completed", "server_count": "1",
    "server_list": [{"server_id": "node)" +
                       std::to_string(getpid()) +
                       R"(", "device": [{"device_id": "0", "rank_id": "0"},
      {"device_id": "1", "rank_id": "1"}, {"device_id": "2", "rank_id": "2"}]}]})");
  return path;
}

// Two jobs at once, whose ranks must not join each other.
void check_launcher(const std::function<Command(int job)>& launcher) {
  in_parallel(2, [&](int job) {
    Command command = launcher(job);
    command.insert(command.end(), {LAUNCHED_RANK, job == 0 ? "10" : "20"});
    const Outcome outcome = run_program(command);
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    for (int rank = 0; rank < 3; ++rank) {
      EXPECT_TRUE(contains(outcome.output,
                           {rank_name(rank) + (job == 0 ? " has 10 11 12." : " has 20 21 22.")}));
    }
  });
}

TEST(Start, AloneAProcessIsAGroupOfOne) {
  check_start(1, [](int /*rank*/) { return init(); });
}

TEST(Start, FromRootInfoThatAnyRankMade) {
  for (const int maker : {0, 2}) {
    const auto root = make_shared_across_fork<RootInfo>();
    const Latch made;
    check_start(3, [&](int rank) {
      if (rank == maker) {
        *root = make_root_info();
        made.arrive();
      }
      made.wait();
      // The maker may be the last to come.
      if (rank == maker) sleep_for(50ms);
      return init(*root, rank, 3);
    });
  }
}

TEST(Start, FromAStoreThatSeveralJobsShare) {
  Folder store;
  Job(6, [&](auto& self) {
    const Options options[] = {{.name = "a"}, {.name = "b"}, {.name = "a", .id = 1}};
    const Communicator world = init(store, self.rank % 2, 2, options[self.rank / 2]);
    std::array<int, 2> processes{};
    world.all_gather(std::array{self.rank}, processes);
    EXPECT_TRUE(processes[0] == self.rank / 2 * 2 && processes[1] == processes[0] + 1);
    check_job(world, self.rank % 2, 2);
  }).finish();
}

TEST(Start, FromAStoreThatAnEarlierJobOfTheseRanksUsed) {
  Folder store;
  check_start(3, [&](int rank) {
    init(store, rank, 3).barrier();
    if (rank == 0) sleep_for(50ms);
    return init(store, rank, 3, {.timeout = 5s});
  });
}

struct AnsweringStore : Folder {
  bool is_set(const std::string& key) override { return has(key); }
};

TEST(Start, NamesRankZeroAtTheTimeoutIfItsKeyIsNotInTheStore) {
  AnsweringStore store;
  setenv("SHOAL_TIMEOUT", "0.2", 1);
  EXPECT_TRUE(throws([&] { init(store, 1, 2); }, ErrorCode::timeout, {"0.2 s", "rank 0"}));
}

struct CtrlC {
  int rank;
};

// The exception comes once the start has waited for about half a second.
void expect_interruption(int rank, const std::function<void()>& start) {
  static int own_rank;
  static std::chrono::steady_clock::time_point time;
  own_rank = rank;
  time = std::chrono::steady_clock::now() + 500ms;
  set_interrupt_check([] {
    if (std::chrono::steady_clock::now() >= time) throw CtrlC{own_rank};
  });
  try {
    start();
    ADD_FAILURE() << "the start succeeded";
  } catch (const CtrlC& thrown) {
    EXPECT_EQ(thrown.rank, rank);
  }
  set_interrupt_check(nullptr);
}

TEST(Start, CanBeInterruptedWhileItWaitsForRankZero) {
  AnsweringStore store;
  expect_interruption(1, [&] { init(store, 1, 2); });
  // The key of a job that has gone.
  expect_interruption(0, [&] { init(store, 0, 2); });
  expect_interruption(1, [&] { init(store, 1, 2); });
}

TEST(Start, TellsThePeersOfARankThatIsInterrupted) {
  for (const int victim : {0, 1}) {
    AnsweringStore store;
    const Latch began;
    Job(3, [&](auto& self) {
      began.arrive();
      began.wait(3);
      const auto start = [&] { init(store, self.rank, 4); };
      if (self.rank == victim) return expect_interruption(victim, start);
      EXPECT_TRUE(throws(start, ErrorCode::aborted, {rank_name(victim) + " was interrupted"}));
    }).finish();
  }
}

TEST(Start, FromACallersAllGather) {
  Folder store;
  check_start(3, [&](int rank) {
    int round = 0;
    const auto all_gather = [&](std::span<const std::byte> own, std::span<std::byte> all) {
      ASSERT_EQ(all.size(), 3 * own.size());
      const std::string prefix = std::to_string(++round);
      store.set(prefix + rank_name(rank), {reinterpret_cast<const char*>(own.data()), own.size()});
      for (int peer = 0; peer < 3; ++peer) {
        std::memcpy(&all[peer * own.size()], store.get(prefix + rank_name(peer)).data(),
                    own.size());
      }
    };
    return init(all_gather, rank, 3);
  });
}

TEST(Start, FromARankTableGivenAsAnArgument) {
  const Folder folder;
  const std::string table = write_rank_table(folder);
  check_start(3, [&](int rank) { return init_from_rank_table(table, rank); });
  EXPECT_TRUE(throws([&] { init_from_rank_table(table, 3); }, ErrorCode::invalid_argument, {"3"}));
}

TEST(Start, FromARankTableNamedByTheEnvironment) {
  const Folder folder;
  setenv("RANK_TABLE_FILE", write_rank_table(folder).c_str(), 1);
  check_start(3, [&](int rank) {
    set_variable("RANK", rank);
    return init();
  });
  set_launcher_variables(0, 2, Port().number());
  EXPECT_TRUE(throws([] { init({.timeout = 2s}); }, std::nullopt, {"ranks.json", "2", "3"}));
}

TEST(Start, FromTorchrunsVariablesWhileItsStoreHoldsThePort) {
  const Port taken;
  check_start(3, [&](int rank) {
    set_launcher_variables(rank, 3, taken.number());
    setenv("TORCHELASTIC_RUN_ID", "none", 1);
    return init();
  });
}

TEST(Start, CanBeRepeatedInOneEnvironment) {
  const Port port;
  check_start(3, [&](int rank) {
    set_launcher_variables(rank, 3, port.number());
    for (int again = 0; again < 10; ++again) run_case(init(), {});
    return init();
  });
}

TEST(Start, FromSlurmsVariablesWithTwoStepsAtOnce) {
  const int job_id = getpid();
  Job(5, [&](auto& self) {
    const int step = self.rank / 3;
    set_variable("SLURM_JOB_ID", job_id);
    set_variable("SLURM_STEP_ID", step);
    set_variable("SLURM_NTASKS", 5);
    set_variable("SLURM_STEP_NUM_TASKS", 3 - step);
    set_variable("SLURM_PROCID", self.rank % 3);
    check_job(init(), self.rank % 3, 3 - step);
  }).finish();
}

TEST(Start, NamesALauncherVariableThatIsWrong) {
  const auto refused = [](const char* name, const char* value) {
    set_launcher_variables(0, 2, Port().number());
    setenv(name, value, 1);
    return throws([] { init({.timeout = 2s}); }, ErrorCode::invalid_argument, {name, value});
  };
  EXPECT_TRUE(refused("RANK", "first"));
  EXPECT_TRUE(refused("RANK", "7"));
  EXPECT_TRUE(refused("WORLD_SIZE", "-2"));
  EXPECT_TRUE(refused("WORLD_SIZE", ""));
}

TEST(Start, UnderShoalRun) {
  check_launcher([](int /*job*/) { return Command{SHOAL_COMMAND, "run", "-n", "3"}; });
}

TEST(Start, UnderOpenMpisMpirun) {
  if (!on_path("mpirun.openmpi")) GTEST_SKIP() << "mpirun.openmpi is not installed (openmpi-bin)";
  // Two mpiruns race to make their common folder.
  const std::array<Folder, 2> folders;
  check_launcher([&](int job) {
    return Command{"env",
                   "TMPDIR=" + folders[job].path(""),
                   "mpirun.openmpi",
                   "--allow-run-as-root",
                   "--oversubscribe",
                   "--mca",
                   "oob_tcp_if_include",
                   "lo",
                   "-n",
                   "3"};
  });
}

TEST(Start, UnderMpichsMpirun) {
  if (!on_path("mpirun.mpich")) GTEST_SKIP() << "mpirun.mpich is not installed (mpich)";
  check_launcher([](int /*job*/) { return Command{"mpirun.mpich", "-iface", "lo", "-n", "3"}; });
}

TEST(Start, UnderTorchrun) {
  if (!on_path("torchrun")) GTEST_SKIP() << "torchrun is not on PATH";
  check_launcher([](int /*job*/) {
    return Command{"torchrun", "--no-python", "--nproc-per-node=3", "--master-addr=127.0.0.1",
                   "--master-port=" + std::to_string(Port().number())};
  });
}

TEST(Subgroup, NeedsNoNewDescriptorAndNoStore) {
  struct NoStore : Store {
    void set(const std::string& key, const std::string& /*value*/) override {
      ADD_FAILURE() << key;
    }
    std::string get(const std::string& key) override { throw std::runtime_error("read " + key); }
  };
  Job job(3, [](auto& self) {
    const Communicator world = self.join();
    world.barrier();
    const std::size_t before = descriptors(getpid()).size();
    if (self.rank == 1) return;
    NoStore store;
    const Communicator pair = init_subgroup(&world, store, {2, 0}, self.rank);
    EXPECT_EQ(pair.world_ranks(), std::vector<int>({2, 0}));
    run_case(pair, {});
    EXPECT_LE(descriptors(getpid()).size(), before);
  });
  job.finish();
  EXPECT_EQ(job.log(0), "");
}

enum class Parent { absent, aborted_on_one_member, lost_a_rank };

void check_fallback(Parent parent) {
  Folder store;
  Job job(3, [&](auto& self) {
    std::optional<Communicator> world;
    if (parent != Parent::absent) world = self.join();
    if (self.rank == 1 && parent == Parent::lost_a_rank) self.die();
    if (self.rank == 1) return;
    if (self.rank == 2 && parent == Parent::aborted_on_one_member) {
      // The other member has already begun, with a parent that was sound.
      sleep_for(100ms);
      world->abort();
    }
    if (self.rank == 0 && parent == Parent::lost_a_rank) {
      EXPECT_TRUE(throws([&] { world->barrier(); }, ErrorCode::peer_died));
    }
    const Communicator pair =
        init_subgroup(world ? &*world : nullptr, store, {2, 0}, self.rank, {.name = "pair"});
    check_job(pair, self.rank == 2 ? 0 : 1, 2);
  });
  job.finish();
  for (const int rank : {0, 2}) EXPECT_TRUE(contains(job.log(rank), {"pair", "store"}));
}

TEST(Subgroup, FallsBackOnTheStoreWithoutAParent) {
  setenv("SHOAL_LOG", "info", 1);
  check_fallback(Parent::absent);
}

TEST(Subgroup, FallsBackOnTheStoreIfItsParentHasFailedOnAnyMember) {
  check_fallback(Parent::aborted_on_one_member);
  check_fallback(Parent::lost_a_rank);
}

TEST(Log, AtTheInfoLevelGivesThePathTakenAndTheTime) {
  setenv("SHOAL_LOG", "info", 1);
  Job job(2, [](auto& self) { self.join().subgroup({0, 1}, {.name = "tp0"}).barrier(); });
  job.finish();
  const std::string log = job.log(0);
  const std::size_t second_line = log.find('\n');
  EXPECT_TRUE(contains(log.substr(0, second_line), {"info", "world", "root info"}));
  EXPECT_TRUE(contains(log.substr(second_line), {"info", "tp0", "derived"}));
  for (const std::string& part : {log.substr(0, second_line), log.substr(second_line)}) {
    EXPECT_TRUE(contains(part, {" ms"}) || contains(part, {" us"})) << part;
  }
}

std::string example(const std::string& name) { return EXAMPLES + name; }

TEST(Example, AllReduceSumsOverAllRanks) {
  const Outcome outcome = run_program({SHOAL_COMMAND, "run", "-n", "4", example("all_reduce")});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_TRUE(
      contains(outcome.output, {"rank 0 of 4: the sum is 10", "rank 3 of 4: the sum is 10"}));
  EXPECT_EQ(run_program({example("all_reduce")}).output, "rank 0 of 1: the sum is 1\n");
}

TEST(Example, GroupsReducesAlongRowsAndColumns) {
  const Outcome outcome = run_program({SHOAL_COMMAND, "run", "-n", "4", example("groups")});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_TRUE(
      contains(outcome.output,
               {"rank 0: row sum 3, column maximum 3", "rank 1: row sum 3, column maximum 4",
                "rank 2: row sum 7, column maximum 3", "rank 3: row sum 7, column maximum 4"}));
}

TEST(Example, ShrinkLosesARankAndFinishes) {
  const Outcome outcome =
      run_program({SHOAL_COMMAND, "run", "--keep-going", "-n", "4", example("shrink")});
  EXPECT_TRUE(contains(
      outcome.output,
      {"step 0: 4 ranks", "rank 1 died", "step 9: 3 ranks", "rank 0 finished as rank 0 of 3",
       "rank 2 finished as rank 1 of 3", "rank 3 finished as rank 2 of 3"}));
}

}  // namespace
}  // namespace shoal::test
