// Ranks that reach each other only over TCP, as those of different hosts do.
#include "cuda/rig.hpp"

namespace shoal::test {
namespace {

using Hosts = OnDevice;
SHOAL_ON_BOTH_DEVICES(Hosts);

TEST_P(Hosts, EveryCallIsExact) {
  across_hosts(3, [](Rig& rig) {
    rig.sweep({0, 1025}, Floats::exact);
    rig.run({.count = mib, .floats = Floats::exact});
    if (is_real()) return;
    EXPECT_EQ(rig.stand_in()->launches, 0);
    EXPECT_EQ(rig.stand_in()->opens, 0);
  });
}

TEST_P(Hosts, CallsFollowTheStreamAndTransfersMatchByTagAndSource) {
  across_hosts(2, [](Rig& rig) {
    const Output fresh = rig.floats(500, static_cast<float>(rig.rank + 1));
    const Output a = rig.floats(500, -1);
    const Output b = rig.floats(500, 7);
    StreamBlocker blocker(rig);
    blocker.block();
    rig.device->copy(rig.stream, static_cast<std::byte*>(fresh.data),
                     static_cast<std::byte*>(a.data), 2000);
    const cuda::Work work = rig.gpu.after(rig.stream).all_reduce(a, a);
    // Neither this thread nor the engine waits for the stream.
    rig.world.async().barrier().wait();
    EXPECT_FALSE(work.wait_for(rig.stream, 20ms));
    blocker.release();
    work.wait(rig.stream);
    EXPECT_TRUE(rig.holds(a, 3));

    int source = -1;
    rig.calls().run(rig.rank == 1 ? Batch().send(a, 0, 7).send(b, 0, 8)
                                  : Batch().recv(a, any_source, 8, &source).recv(b, 1, 7));
    if (rig.rank == 1) return;
    EXPECT_EQ(source, 1);
    EXPECT_TRUE(rig.holds(a, 7) && rig.holds(b, 3));
  });
}

TEST_P(Hosts, AnAllReduceIsQuantisedOnlyBetweenThem) {
  across_hosts(2, [](Rig& rig) {
    // Beside the 127 in its block, 1.25 becomes 1.
    const auto sum_on = [&](const cuda::Communicator& gpu) {
      const Output data = rig.floats(100, rig.rank == 0 ? 1.25F : 0);
      const Output peak = rig.floats(1, rig.rank == 0 ? 127 : 0);
      rig.device->copy(rig.stream, static_cast<std::byte*>(peak.data),
                       static_cast<std::byte*>(data.data) + 99 * sizeof(float), sizeof(float));
      gpu.on(rig.stream).all_reduce(data, data, Reduce::sum, Quantization::int8);
      return Output(data.data, 99, data.type);
    };
    EXPECT_TRUE(rig.holds(sum_on(rig.gpu), 1));
    const cuda::Communicator alone(rig.world.split(rig.rank, 0).value(), rig.device);
    EXPECT_TRUE(rig.holds(sum_on(alone), rig.rank == 0 ? 1.25F : 0));
  });
}

TEST_P(Hosts, ErrorsReachEveryRank) {
  across_hosts(2, [](Rig& rig) {
    const Output data = rig.floats(100, 1);
    const auto call_on = [&](const cuda::Communicator& gpu, Reduce op) {
      return [&, op] { gpu.on(rig.stream).all_reduce(data, data, op); };
    };
    EXPECT_TRUE(throws(call_on(rig.gpu, rig.rank == 0 ? Reduce::sum : Reduce::max),
                       ErrorCode::mismatch, {"all_reduce #1", "100 x float32 (max)"}));
    const cuda::Communicator aborted(rig.world, rig.device);
    if (rig.rank == 1) aborted.abort();
    EXPECT_TRUE(throws(call_on(aborted, Reduce::sum), ErrorCode::aborted, {"rank 1 aborted"}));
    EXPECT_TRUE(rig.holds(data, 1));

    if (!is_real()) {
      const cuda::Communicator starved(rig.world, rig.device);
      const Output large = rig.floats(mib, 1);
      if (rig.rank == 1) rig.stand_in()->largest_pinned_allocation = mib;
      EXPECT_TRUE(throws([&] { starved.on(rig.stream).all_reduce(large, large); }, std::nullopt,
                         {"rank 1 failed", "out of memory"}));
    }
    rig.world.barrier();
  });
}

TEST_P(Hosts, SurvivorsNameAKilledRank) {
  Job(3, [](const Job::Self& self) {
    setenv("SHOAL_TRANSPORT", "tcp", 1);
    const std::shared_ptr<DeviceApi> device = open();
    Rig rig(self.join(), device);
    const Output data = rig.floats(100, 1);
    rig.calls().all_reduce(data, data);
    rig.world.barrier();
    if (rig.rank == 1) self.die();
    EXPECT_TRUE(throws([&] { rig.calls().all_reduce(data, data); }, ErrorCode::peer_died,
                       {"all_reduce #2", "rank 1 died"}));
    EXPECT_TRUE(rig.holds(data, 3));
  }).finish();
}

}  // namespace
}  // namespace shoal::test
