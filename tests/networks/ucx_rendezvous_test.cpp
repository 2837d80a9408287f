// Ranks that are killed, stopped or aborted in the middle of UCX's rendezvous.
#include <sys/mman.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <span>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

class UcxRendezvous : public testing::Test {
 protected:
  void SetUp() override {
    setenv("SHOAL_TRANSPORT", "ucx", 1);
    setenv("UCX_TLS", "tcp", /*replace=*/0);
    setenv("UCX_NET_DEVICES", "lo", 1);
    isolated([] {
      try {
        init_all(2);
      } catch (const Error& error) {
        if (error.code() != ErrorCode::unsupported) throw;
        GTEST_SKIP() << error.what();
      }
    });
  }
};

std::span<int> map_ints(std::size_t count) {
  void* const start = mmap(nullptr, count * sizeof(int), PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return {static_cast<int*>(start), count};
}

// Any later access by this process or its peers is a fault.
void revoke(std::span<int> data) {
  checked(mprotect(data.data(), data.size_bytes(), PROT_NONE), "mprotect");
}

// Moves large messages between all ranks until a call fails, and then throws.
[[noreturn]] void exchange_for_ever(const Communicator& group, std::span<int> in,
                                    std::span<int> out, const Latch& calls) {
  for (;; calls.arrive()) group.all_to_all(in, out);
}

// The first kills come while UCX is still connecting.
TEST_F(UcxRendezvous, SurvivorsNameARankThatIsKilledAtAnyMomentAndGoOn) {
  std::mt19937 random(2);
  for (int round = 0; round < 10 && !HasFailure(); ++round) {
    const int victim = round % 3;
    const Latch joined;
    const Latch calls;
    Job job(3, [&](const Job::Self& self) {
      const Communicator world = self.join();
      const std::span in = map_ints(3 * mib / 2);
      const std::span out = map_ints(in.size());
      joined.arrive();
      joined.wait(3);
      EXPECT_TRUE(throws([&] { exchange_for_ever(world, in, out, calls); }, ErrorCode::peer_died,
                         {rank_name(victim)}));
      revoke(in);
      revoke(out);
      run_case(world.shrink(), {.collective = Collective::all_gather, .count = 100'003});
    });
    joined.wait(3);
    if (round >= 6) calls.wait(3);
    sleep_for(std::chrono::microseconds(random() % 3000));
    job.kill(victim);
    job.finish();
  }
}

TEST_F(UcxRendezvous, AnAbortFreesTheBuffersThoughThePeerIsStoppedAndSparesOtherGroups) {
  for (int round = 0; round < 3 && !HasFailure(); ++round) {
    const Latch calls;
    const Latch stopped;
    const Latch aborted;
    Job job(3, [&](const Job::Self& self) {
      const Communicator world = self.join();
      const Case large{.collective = Collective::all_gather, .count = 500'003};
      if (self.rank == 2) {
        stopped.wait();
        run_case(world.subgroup({0, 2}), large);
        aborted.arrive();
        return run_case(world, large);
      }
      const Communicator pair = world.subgroup({0, 1});
      const std::span in = map_ints(4 * mib);
      const std::span out = map_ints(in.size());
      // This call is under way between the two from before the stop until after the abort.
      const Trial bystander(large, world);
      const Handle pending = bystander.start(world.async());
      in_parallel(self.rank == 0 ? 2 : 1, [&](int thread) {
        if (thread == 0) {
          EXPECT_TRUE(
              throws([&] { exchange_for_ever(pair, in, out, calls); }, std::nullopt, {"abort"}));
        } else {
          stopped.wait();
          pair.abort();
        }
      });
      revoke(in);
      revoke(out);
      if (self.rank == 0) run_case(world.subgroup({0, 2}), large);
      pending.wait();
      bystander.check();
    });
    calls.wait(4);
    sleep_for(round * 1ms);
    job.stop(1);
    stopped.arrive();
    aborted.wait();
    job.resume(1);
    job.finish();
  }
}

TEST_F(UcxRendezvous, ARankThatWaitsForAStoppedPeerSleepsAndThenCompletes) {
  const Latch connected;
  const Latch stopped;
  Job job(2, [&](const Job::Self& self) {
    const Communicator world = self.join();
    run_case(world, {.count = 100'003, .floats = Floats::exact});
    connected.arrive();
    stopped.wait();
    const Trial large({.collective = Collective::all_gather, .count = 300'000}, world);
    std::vector handles{large.start(world.async())};
    // These overfill UCX's queue in shared memory, for which it has no event.
    const std::vector<std::vector<int>> sent(200, std::vector<int>(2500, 7));
    std::vector<int> received(sent[0].size());
    const std::array groups{world.subgroup({0, 1}), world.subgroup({0, 1}), world.subgroup({0, 1})};
    for (std::size_t index = 0; index < sent.size(); ++index) {
      const Communicator& group = groups.at(index % groups.size());
      if (self.rank == 0) {
        handles.push_back(group.async().send(sent[index], 1));
      } else {
        group.recv(received, 0);
        EXPECT_TRUE(std::exchange(received, std::vector<int>(received.size())) == sent[index]);
      }
    }
    for (const Handle& handle : handles) handle.wait();
    large.check();
  });
  connected.wait(2);
  job.stop(1);
  stopped.arrive();
  clockid_t clock = 0;
  ASSERT_EQ(clock_getcpuclockid(job.pid(0), &clock), 0);
  const auto used = [&] {
    timespec time{};
    clock_gettime(clock, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  };
  sleep_for(200ms);
  EXPECT_TRUE(eventually(
      [&] {
        const double before = used();
        sleep_for(500ms);
        return used() - before < 0.02 * 0.5;
      },
      10s));
  job.resume(1);
  job.finish();
}

TEST_F(UcxRendezvous, BothEndsMayExitAsSoonAsTheirCallsReturn) {
  for (int round = 0; round < 8 && !HasFailure(); ++round) {
    Job(2, [&](const Job::Self& self) {
      const Communicator world = self.join();
      std::vector<int> expected(round < 4 ? 300'001 : 3);
      std::iota(expected.begin(), expected.end(), round);
      std::vector<int> data = self.rank == 0 ? expected : std::vector<int>(expected.size());
      if (round % 2 == 0) {
        world.broadcast(data, 0);
      } else {
        self.rank == 0 ? world.send(data, 1) : (void)world.recv(data, 0);
      }
      if (self.rank == round / 2 % 2 && data == expected) _exit(0);
      EXPECT_TRUE(data == expected);
    }).finish();
  }
}

}  // namespace
}  // namespace shoal::test
