// Shared memory returns though a peer never creates a group, or dies.
#include <unistd.h>

#include <array>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

bool shared_memory_falls_to(std::size_t bytes) {
  return eventually([&] { return shared_bytes({getpid()}) <= bytes; }, 5s);
}

TEST(Leaks, FailedGroupsThatAPeerNeverCreatesKeepOnlyTheirError) {
  if (over_network()) GTEST_SKIP() << "no memory is shared";
  on_processes(2, [](auto& world) {
    constexpr int groups = 50;
    const Trial trial({.count = 256 * kib}, world);
    if (world.rank() == 0) {
      for (int index = 0; index < groups; ++index) {
        const Communicator group = world.subgroup({0, 1});
        const Handle unfinished = trial.start(group.async());
        group.abort();
      }
      EXPECT_TRUE(shared_memory_falls_to(2 * mib + groups * (4 * kib))) << shared_bytes({getpid()});
    }
    world.barrier();
    for (int index = 0; world.rank() == 1 && index < 2; ++index)
      EXPECT_TRUE(throws([&] { trial.start(world.subgroup({0, 1})); }, ErrorCode::aborted));
    world.barrier();
  });
}

TEST(Leaks, WhatOtherMembersUsedReturnsThoughOneNeverComes) {
  if (over_network()) GTEST_SKIP() << "no memory is shared";
  on_processes(3, [](auto& world) {
    constexpr int groups = 50;
    std::vector<int> data(64 * kib);
    for (int index = 0; world.rank() < 2 && index < groups; ++index) {
      const Communicator group = world.subgroup({0, 1, 2});
      world.rank() == 0 ? group.send(data, 1) : group.recv(data, 0);
    }
    world.barrier();
    EXPECT_TRUE(shared_memory_falls_to(3 * mib + 2 * groups * (4 * kib)))
        << shared_bytes({getpid()});
    world.barrier();
  });
}

TEST(Leaks, WhatWasSentToALatecomerStillArrives) {
  on_processes(2, [](auto& world) {
    std::vector<int> first(500, world.rank() == 0 ? 7 : 0);
    std::vector<int> second(500, world.rank() == 0 ? 8 : 0);
    if (world.rank() == 0) {
      for (const bool sends : {false, true}) {
        const Communicator group = world.subgroup({0, 1});
        sends ? group.send(second, 1) : group.broadcast(first, 0);
        group.abort();
      }
      // This would reuse their memory.
      run_case(world.subgroup({0}), {});
      sleep_for(300ms);
    }
    run_case(world, {.count = 500});
    if (world.rank() == 0) return world.barrier();
    world.subgroup({0, 1}).broadcast(first, 0);
    world.subgroup({0, 1}).recv(second, 0);
    EXPECT_EQ(first, std::vector(500, 7));
    EXPECT_EQ(second, std::vector(500, 8));
    world.barrier();
  });
}

TEST(Leaks, ADeadRanksBuffersReturnOnceTheSurvivorsHaveShrunk) {
  if (over_network()) GTEST_SKIP() << "no memory is shared";
  const Latch read;
  Job(3, [&](auto& self) {
    const Communicator world = self.join();
    Vector<char> own(self.rank == 2 ? 32 * mib : 0);
    std::vector<char> copy(mib);
    world.broadcast(self.rank == 2 ? std::span(own).first(mib) : std::span(copy), 2);
    EXPECT_GE(shared_bytes({getpid()}), 32 * mib);
    read.arrive();
    read.wait(3);
    if (self.rank == 2) self.die();
    EXPECT_TRUE(throws([&] { world.barrier(); }, ErrorCode::peer_died));
    const Communicator survivors = world.shrink();
    EXPECT_TRUE(shared_memory_falls_to(8 * mib)) << shared_bytes({getpid()});
    EXPECT_EQ(read_file("/proc/self/maps").find("/memfd:shoal-heap"), std::string::npos);
    // The next call's buffers would count in the other survivor's measurement.
    survivors.barrier();
    run_case(survivors, {.count = mib, .memory = Memory::allocator});
  }).finish();
}

}  // namespace
}  // namespace shoal::test
