// Ranks that leave a group or the job, or cannot connect, are named for that and not as dead.
#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>

#include <array>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

Communicator join_over_tcp(const Job::Self& self) {
  setenv("SHOAL_TRANSPORT", "tcp", 1);
  return self.join({.timeout = 10s});
}

TEST(RemoteLeaving, OfAGroupIsToldToAPeerThatIsThousandsOfGroupsLate) {
  const Latch destroyed;
  const Latch over;
  Job(2, [&](const Job::Self& self) {
    const Communicator world = join_over_tcp(self);
    std::array word = {7 * self.rank};
    if (self.rank == 1) {
      world.subgroup({0, 1}, {.name = "early"}).broadcast(word, 1);
      for (int group = 0; group < 3000; ++group) world.subgroup({0, 1});
      destroyed.arrive();
      return over.wait();
    }
    destroyed.wait();
    const Communicator early = world.subgroup({0, 1}, {.name = "early"});
    early.broadcast(word, 1);
    EXPECT_EQ(word[0], 7);
    EXPECT_TRUE(throws([&] { early.barrier(); }, ErrorCode::peer_left, {"rank 1 left"}));
    EXPECT_TRUE(throws([&] { world.subgroup({0, 1}).recv(word, 1); }, ErrorCode::peer_left));
    EXPECT_LT(destroyed.seconds_since_last_arrival(), 2);
    over.arrive();
  }).finish();
}

// Each rank in turn is 1,500 groups ahead, and its messages come for groups that are long gone.
TEST(RemoteLeaving, OfGroupsThatAllHaveDestroyedLeavesNoMemoryBehind) {
  Job(2, [&](const Job::Self& self) {
    const Communicator world = join_over_tcp(self);
    const auto memory_after_laps = [&](int laps) {
      for (int step = 0; step < 2 * laps; ++step) {
        for (int group = 0; step % 2 == self.rank && group < 1500; ++group) {
          const Communicator pair = world.subgroup({0, 1});
          if (self.rank == 1) pair.send(std::array{0}, 0);
          if (self.rank == 1 && group % 2 == 0) pair.abort();
        }
        world.barrier();
      }
      for (int call = 0; call < 10; ++call) world.barrier();
      return mallinfo2().uordblks;
    };
    const std::size_t before = memory_after_laps(2);
    EXPECT_LT(memory_after_laps(8), before + 256 * kib);
  }).finish();
}

TEST(RemoteLeaving, OfALargeJobIsToldToRanksThatWereNeverConnected) {
  isolated([] {
    setenv("SHOAL_TRANSPORT", "tcp", 1);
    constexpr int size = 70;
    std::vector<Communicator> ranks = init_all(size, {.timeout = 10s});
    ranks.pop_back();
    for (const int rank : {0, 33, size - 2}) {
      std::array word = {0};
      EXPECT_TRUE(throws([&] { ranks[rank].recv(word, size - 1); }, ErrorCode::peer_left));
    }
  });
}

TEST(RemoteLeaving, IsToldToAStoppedRankThatWasNeverConnected) {
  const Latch joined;
  const Latch stopped;
  const Latch left;
  Job job(2, [&](const Job::Self& self) {
    const Communicator world = join_over_tcp(self);
    joined.arrive();
    if (self.rank == 1) return stopped.wait();
    left.wait();
    EXPECT_TRUE(throws([&] { world.barrier(); }, ErrorCode::peer_left, {"rank 1 left"}));
  });
  joined.wait(2);
  job.stop(0);
  stopped.arrive();
  job.wait(1);
  job.resume(0);
  left.arrive();
  job.finish();
}

TEST(NoFreeDescriptor, IsToldToAPeerThatIsNotConnectedAndCanPass) {
  // With one free descriptor, the rank can accept a connection but cannot dial back.
  for (const int free : {0, 1}) {
    const Latch met;
    Job(2, [&](const Job::Self& self) {
      const Communicator world = join_over_tcp(self);
      if (self.rank == 0) {
        set_limit(RLIMIT_NOFILE, 64);
        std::vector<int> files;
        for (int file = 0; (file = open("/dev/null", O_RDONLY)) >= 0;) files.push_back(file);
        for (int index = 0; index < free; ++index) close(files[index]);
        met.arrive();
        met.wait(2);
        set_limit(RLIMIT_NOFILE, 256);
        met.arrive();
      } else {
        met.wait();
        EXPECT_TRUE(throws(
            [&] {
              world.subgroup({0, 1}).barrier();
            },
            ErrorCode::system, {"rank 0 of the job", "open files"}));
        EXPECT_LT(met.seconds_since_last_arrival(), 3);
        met.arrive();
        met.wait(3);
      }
      world.barrier();
    }).finish();
  }
}

}  // namespace
}  // namespace shoal::test
