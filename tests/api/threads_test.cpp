// SHOAL_THREADS: a rank's large calls on several threads.
#include <algorithm>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

long worker_threads() {
  const std::vector<std::string> tasks = list_folder("/proc/self/task");
  return std::count_if(tasks.begin(), tasks.end(), [](const std::string& task) {
    return read_file("/proc/self/task/" + task.substr(task.rfind('/') + 1) + "/comm") ==
           "shoal-worker\n";
  });
}

void check_large(const Communicator& group, std::size_t bytes, Floats floats = Floats::any) {
  std::uint64_t seed = 0;
  for (const Collective collective : every_collective) {
    run_case(group, {.collective = collective,
                     .count = bytes / 2 + ++seed,
                     .type = DataType::bfloat16,
                     .op = Reduce::avg,
                     .root = group.size() - 1,
                     .in_place = seed % 2 == 0,
                     .memory = Memory::mixed,
                     .unaligned = seed % 3 == 0,
                     .floats = floats,
                     .seed = seed});
  }
}

TEST(WorkerThreads, GiveTheSameBitsThoughRanksHaveDifferentNumbersOfThreads) {
  Job(3, [](const Job::Self& self) {
    const int threads = std::array{3, 1, 4}.at(self.rank);
    set_variable("SHOAL_THREADS", threads);
    const Communicator world = self.join();
    run_case(world, {.count = 100'000});
    EXPECT_EQ(worker_threads(), 0);
    check_large(world, mib);
    run_case(world, {.count = 2 * mib + 1});
    run_case(world.split(0, 0, {.algorithm = "nhr"}).value(),
             {.count = mib, .floats = Floats::exact});
    EXPECT_TRUE(eventually([&] { return worker_threads() == threads - 1; }, 10s));
  }).finish();
}

TEST(WorkerThreads, ServeGroupsOnSeveralThreadsAndEndWithTheirRank) {
  isolated([] {
    set_variable("SHOAL_THREADS", 2);
    on_threads(2, [](const Communicator& world) {
      const std::array groups{world, world.subgroup({1, 0})};
      in_parallel(2, [&](int which) { check_large(groups.at(which), mib); });
    });
    EXPECT_TRUE(eventually([] { return worker_threads() == 0; }, 10s));
  });
}

TEST(WorkerThreads, StayWithinTheLimitAndIdleWithoutProcessorTime) {
  isolated([] {
    set_variable("SHOAL_THREADS", 8);
    const Communicator alone = init_all(1).front();
    EXPECT_TRUE(throws([&] { alone.set_thread_limit(0); }, ErrorCode::invalid_argument, {"not 0"}));
    for (const int limit : {1, 3}) {
      alone.set_thread_limit(limit);
      run_case(alone, {.count = mib});
      EXPECT_TRUE(eventually([&] { return worker_threads() == limit - 1; }, 10s));
    }
    const double before = cpu_seconds();
    sleep_for(300ms);
    EXPECT_LT(cpu_seconds() - before, 0.05);
  });
}

TEST(WorkerThreads, ABadSettingIsRefused) {
  isolated([] {
    for (const char* value : {"0", "17", "2x", "all"}) {
      setenv("SHOAL_THREADS", value, 1);
      EXPECT_TRUE(throws([] { init_all(1); }, ErrorCode::invalid_argument, {value, "1 to 16"}));
    }
  });
}

}  // namespace
}  // namespace shoal::test
