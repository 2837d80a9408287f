// Processes that end, or lose a peer, in the middle of their calls.
#include <sys/time.h>

#include <array>
#include <csignal>
#include <thread>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

TEST(Shrink, OfAGridReleasesTheRankThatNeverNeededTheDeadOne) {
  const Latch dying;
  Job(4, [&](auto& self) {
    const Communicator world = self.join();
    const Communicator row = *world.split(self.rank / 2);
    const Communicator column = *world.split(self.rank % 2);
    const auto train = [&] {
      for (int step = 0;; ++step) {
        if (self.rank == 3 && step == 5) {
          dying.arrive();
          self.die();
        }
        run_case(row, {});
        run_case(column, {});
      }
    };
    EXPECT_TRUE(throws(train, std::nullopt));
    const Communicator shrunk = world.shrink();
    EXPECT_LT(dying.seconds_since_last_arrival(), 5);
    EXPECT_EQ(shrunk.size(), 3);
    check_works(shrunk);
  }).finish();
}

// `Job` checks that each process ends with status 0.
TEST(Exit, FromASignalHandlerEndsTheProcessWhereverItsThreadIs) {
  for (int delay = 1; delay <= (over_network() ? 3 : 30); ++delay) {
    Job(2, [&](auto& self) {
      static const Communicator world = self.join();
      static const Communicator other = world.subgroup({0, 1});
      std::array unused{0};
      if (delay % 2 == 0) other.async().recv(unused, any_source);
      std::signal(SIGALRM,
                  [](int /*signal*/) { std::exit(0); });  // NOLINT(bugprone-signal-handler)
      std::vector<int> data(delay % 3 == 0 ? 100'000 : 1);
      // The first call allocates, and `exit` inside `malloc` is the program's own fault.
      for (int calls = 0; calls < 20; ++calls) world.all_reduce(data, data);
      const itimerval timer{{}, {0, 100L * delay}};
      if (self.rank == 0) setitimer(ITIMER_REAL, &timer, nullptr);
      const auto work = [&] {
        for (;;) world.all_reduce(data, data);
      };
      // A rank that is in the middle of a frame cannot tell another host that it leaves.
      EXPECT_TRUE(throws(work, std::nullopt, {over_network() ? "rank 0" : "rank 0 left"}));
      std::exit(0);
    }).finish();
  }
}

TEST(Exit, LeavesAThreadThatIsBlockedInAStaticCommunicatorAlone) {
  Job(1, [](auto& /*self*/) {
    // It goes after the communicator, and gives the thread time to notice.
    static const std::shared_ptr<void> slow(nullptr, [](void* /*none*/) { sleep_for(200ms); });
    static const Communicator alone = init_all(1).front();
    std::thread([] {
      std::array data{0};
      alone.recv(data, 0);
    }).detach();
    sleep_for(200ms);
    std::exit(0);
  }).finish();
}

}  // namespace
}  // namespace shoal::test
