#include "support/checks.hpp"

#include <unistd.h>

namespace shoal::test {

void check_survivors(const Kill& kill, const std::function<Job(const Job::Rank&)>& launch,
                     const std::function<Communicator(const Job::Self&)>& join) {
  const Latch busy;
  const Latch killed;
  const Latch over;
  Job job = launch([&](const Job::Self& self) {
    const Communicator world = join(self);
    const Trial trial(kill.during, world);
    const auto work = [&] {
      trial.start(world);
      // By now the rank has connections for a child to inherit.
      if (self.rank == kill.victim && kill.remains == Remains::forked_child && fork() == 0) {
        eventually([&] { return over.arrivals() > 0; }, 60s);
        _exit(0);
      }
      for (busy.arrive();; trial.check()) trial.start(world);
    };
    EXPECT_TRUE(throws(work, ErrorCode::peer_died, {rank_name(kill.victim) + " died"}));
    EXPECT_LT(killed.seconds_since_last_arrival(), 2);
    trial.check_guards();

    std::vector<int> expected = {0, 1, 2, 3};
    std::erase(expected, kill.victim);
    const Communicator survivors = world.shrink();
    EXPECT_EQ(survivors.world_ranks(), expected);
    EXPECT_EQ(expected[survivors.rank()], self.rank);
    check_works(survivors);
    run_case(survivors, kill.during);
  });
  busy.wait(4);
  sleep_for(20ms);
  killed.arrive();
  job.kill(kill.victim);
  if (kill.remains != Remains::zombie) job.wait(kill.victim);
  for (int rank = 0; rank < 4; ++rank) {
    if (rank != kill.victim) job.wait(rank);
  }
  over.arrive();
}

void check_idle(const Communicator& world) {
  world.barrier();
  const double before = cpu_seconds();
  // One rank is idle, one blocks, one waits for a handle, and one leaves its call to the progress
  // thread.
  if (world.rank() == 0) sleep_for(2s);
  if (world.rank() < 2) {
    world.barrier();
  } else {
    const Handle handle = world.async().barrier();
    if (world.rank() == 3) sleep_for(2s);
    handle.wait();
  }
  EXPECT_LT(cpu_seconds() - before, 0.02 * 2);
}

}  // namespace shoal::test
