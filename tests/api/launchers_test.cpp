// Which job a process belongs to, where several launchers or several jobs are present.
#include <unistd.h>

#include <array>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

// $PROGRAM prints its rank and what it has gathered.
Outcome run_script(const std::string& script) {
  const Folder folder;
  setenv("TMPDIR", folder.path("").c_str(), 1);
  setenv("PROGRAM", LAUNCHED_RANK, 1);
  setenv("SHOAL", SHOAL_COMMAND, 1);
  Outcome outcome = run_program({"sh", "-c", script});
  unsetenv("TMPDIR");
  return outcome;
}

void expect_worlds(const std::string& script, int worlds, int size) {
  const Outcome outcome = run_script(script);
  EXPECT_EQ(outcome.status, 0) << script << "\n" << outcome.output;
  std::string line = rank_name(size - 1) + " has";
  for (int rank = 0; rank < size; ++rank) line += " " + std::to_string(rank);
  int found = 0;
  for (std::size_t at = 0; (at = outcome.output.find(line + ".", at)) != line.npos; ++at) ++found;
  EXPECT_EQ(found, worlds) << script << "\n" << outcome.output;
}

void expect_script_fails(const std::string& script, Words words) {
  const Outcome outcome = run_script(script);
  EXPECT_NE(outcome.status, 0) << script;
  EXPECT_TRUE(contains(outcome.output, words)) << script;
}

void check_nesting(const std::string& mpirun, const std::string& rank_variable) {
  expect_worlds("RANK=0 WORLD_SIZE=1 " + mpirun + " -n 2 $PROGRAM", 1, 2);
  expect_worlds("RANK=0 WORLD_SIZE=5 " + mpirun + " -n 2 $PROGRAM", 1, 2);
  expect_worlds("$SHOAL run -n 1 --no-pin " + mpirun + " -n 2 $PROGRAM", 1, 2);
  expect_worlds(mpirun + " -n 2 $SHOAL run -n 3 $PROGRAM", 2, 3);
  expect_worlds("RANK=0 WORLD_SIZE=1 " + mpirun + " -n 2 $SHOAL run -n 1 $PROGRAM", 2, 1);
  expect_worlds("RANK=0 WORLD_SIZE=1 " + mpirun + " -n 2 sh -c 'RANK=$" + rank_variable +
                    " WORLD_SIZE=2 exec $PROGRAM'",
                1, 2);
  expect_script_fails(mpirun + " -n 2 env RANK=0 WORLD_SIZE=1 $PROGRAM",
                      {"WORLD_SIZE=1", rank_variable});
}

TEST(Nesting, OfOpenMpiGivesTheInnerJob) {
  if (!on_path("mpirun.openmpi")) GTEST_SKIP() << "mpirun.openmpi is not installed (openmpi-bin)";
  check_nesting(
      "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none "
      "--mca oob_tcp_if_include lo",
      "OMPI_COMM_WORLD_RANK");
}

TEST(Nesting, OfMpichGivesTheInnerJob) {
  if (!on_path("mpirun.mpich")) GTEST_SKIP() << "mpirun.mpich is not installed (mpich)";
  check_nesting("mpirun.mpich -iface lo", "PMI_RANK");
}

TEST(Nesting, MpichWithAPmiPortIsNeverAWorldOfOne) {
  if (!on_path("mpirun.mpich")) GTEST_SKIP() << "mpirun.mpich is not installed (mpich)";
  const std::string mpirun = "mpirun.mpich -iface lo -pmi-port -n 2 ";
  expect_script_fails(mpirun + "$PROGRAM", {"MPICH", "-pmi-port", "PMI_SIZE"});
  expect_script_fails("RANK=0 WORLD_SIZE=1 " + mpirun + "$PROGRAM", {"-pmi-port", "WORLD_SIZE=1"});
  expect_worlds(mpirun + "-genv PMI_SIZE 2 $PROGRAM", 1, 2);
  expect_worlds(mpirun + "$SHOAL run -n 1 $PROGRAM", 2, 1);
}

void set_slurm_step(int step, int rank, int size) {
  set_variable("SLURM_JOB_ID", getppid());
  set_variable("SLURM_STEP_ID", step);
  set_variable("SLURM_STEP_NUM_NODES", 1);
  set_variable("SLURM_STEP_NUM_TASKS", size);
  set_variable("SLURM_PROCID", rank);
}

// Processes 2j and 2j + 1 must be the two ranks of job j.
void expect_pair(const Communicator& world, int process) {
  ASSERT_EQ(world.size(), 2);
  std::array<int, 2> processes{};
  world.all_gather(std::array{process}, processes);
  EXPECT_EQ(processes, (std::array{process / 2 * 2, process / 2 * 2 + 1}));
}

// Rank 0 of the first job and rank 1 of the second come first, and must wait for their own.
void check_two_jobs(const std::function<Communicator(int job, int rank)>& start) {
  Job(4, [&](auto& self) {
    if (self.rank == 1 || self.rank == 2) sleep_for(200ms);
    expect_pair(start(self.rank / 2, self.rank % 2), self.rank);
  }).finish();
}

TEST(Nesting, AStepOfOneTaskOnlyPlacesARankThatAScriptHasNumbered) {
  for (const auto& names : {std::array{"RANK_ID", "RANK_SIZE"}, std::array{"RANK", "WORLD_SIZE"}}) {
    const Port port;
    Job(2, [&](auto& self) {
      set_slurm_step(self.rank, 0, 1);
      set_variable(names[0], self.rank);
      set_variable(names[1], 2);
      set_variable("MASTER_PORT", port.number());
      expect_pair(init(), self.rank);
    }).finish();
  }
}

TEST(Nesting, ShoalRunInsideAStepIsAJobOfItsOwn) {
  set_slurm_step(0, 1, 4);
  expect_worlds("$SHOAL run -n 1 $PROGRAM", 1, 1);
  expect_worlds("$SHOAL run -n 4 $PROGRAM", 1, 4);
}

TEST(Nesting, BothLaunchersAreNamedIfNeitherIsKnownToBeMeant) {
  set_slurm_step(0, 1, 4);
  for (const auto& [rank, size, value] :
       {std::tuple("RANK", "WORLD_SIZE", 1), std::tuple("RANK_ID", "RANK_SIZE", 8)}) {
    set_variable(rank, 0);
    set_variable(size, value);
    EXPECT_TRUE(throws([] { init({.timeout = 1s}); }, ErrorCode::invalid_argument,
                       {size, "Slurm", "SLURM_PROCID=1"}));
    unsetenv(rank);
    unsetenv(size);
  }
}

TEST(TwoJobs, WithOnePortAndDifferentAddressesNeverMeet) {
  const Port port;
  check_two_jobs([&](int job, int rank) {
    set_launcher_variables(rank, 2, port.number());
    setenv("MASTER_ADDR", job == 0 ? "127.0.0.1" : "127.0.0.2", 1);
    return init();
  });
}

TEST(TwoJobs, WhoseScriptsExportSlurmsRankAndOnePortNeverMeet) {
  const Port port;
  check_two_jobs([&](int job, int rank) {
    set_slurm_step(job, rank, 2);
    set_launcher_variables(rank, 2, port.number());
    return init();
  });
}

TEST(TwoJobs, FromOneRankTableAreToldApartByTheirLauncher) {
  const Folder folder;
  write_file(folder.path("ranks.json"), R"({"server_list": [{"server_id": "node", "device":
    [{"device_id": "0", "rank_id": "0"}, {"device_id": "1", "rank_id": "1"}]}]})");
  check_two_jobs([&](int job, int rank) {
    set_slurm_step(job, rank, 2);
    return init_from_rank_table(folder.path("ranks.json"), rank);
  });
}

TEST(OneJob, MaySpellItsAddressInSeveralWays) {
  const Port port;
  const std::array spellings = {"localhost", "127.0.0.1", "::1", "0.0.0.0"};
  Job(4, [&](auto& self) {
    set_launcher_variables(self.rank, 4, port.number());
    setenv("MASTER_ADDR", spellings.at(self.rank), 1);
    check_works(init());
  }).finish();
}

}  // namespace
}  // namespace shoal::test
