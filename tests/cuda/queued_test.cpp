// Calls that fail while their kernels are still queued, or under way.
#include "cuda/rig.hpp"

namespace shoal::test {
namespace {

using Queued = OnDevice;
SHOAL_ON_BOTH_DEVICES(Queued);

// One rank's stream is held, and the other gives up on it.
TEST_P(Queued, AKernelThatIsQueuedWhenItsCallTimesOutDoesNothing) {
  for (const int late : {0, 1}) {
    on(Ranks::processes, 2, [&](Rig& rig) {
      const Output in = rig.floats(1000, 1);
      const Output out = rig.floats(1000, 7);
      StreamBlocker blocker(rig);
      rig.calls().all_reduce(in, in);
      rig.gpu.synchronize(rig.stream);
      rig.world.barrier();
      if (rig.rank == late) blocker.block();
      rig.calls().all_reduce(in, out);
      const cuda::Work fused =
          rig.gpu.after(rig.stream)
              .all_reduce_add_rms_norm(in, in, Input(in.data, 100, in.type), 1e-6F, out);
      fused.wait(rig.stream);
      rig.world.barrier();
      if (rig.rank != late) {
        rig.gpu.set_timeout(100ms);
        EXPECT_TRUE(throws([&] { rig.gpu.synchronize(rig.stream); }, ErrorCode::timeout,
                           {"waiting for the stream of " + rank_name(late)}));
      }
      rig.world.barrier();
      // The failure is known, but the GPU has yet to pass the call.
      EXPECT_TRUE(rig.gpu.error() && (rig.rank != late || !fused.test()));
      blocker.release();
      rig.drain();
      rig.world.barrier();
      EXPECT_TRUE(rig.holds(out, 7));
      EXPECT_TRUE(throws([&] { fused.test(); }, ErrorCode::timeout));
    });
  }
}

TEST(CudaQueued, AKernelThatHasStartedIsWaitedFor) {
  on_processes(2, [](const Communicator& world) {
    Rig rig(world, HostDevice::make({}));
    const Output data = rig.floats(1000, 1);
    std::atomic<bool> has_started = false;
    rig.stand_in()->before_kernel = [&] {
      has_started = true;
      await([&] { return rig.gpu.error() != nullptr; });
      sleep_for(100ms);
    };
    rig.calls().all_reduce(data, data);
    await([&] { return rig.rank != 0 || has_started; });
    world.barrier();
    if (rig.rank == 1) rig.gpu.set_timeout(1ms);
    EXPECT_TRUE(throws([&] { rig.gpu.synchronize(rig.stream); }, ErrorCode::timeout));
    EXPECT_TRUE(rig.holds(data, 2));
  });
}

// Rank 0 stops after it has claimed rank 1's buffers, with its stream held.
TEST(CudaQueued, ARankThatIsStoppedWhileItEnqueuesLaunchesNothingLater) {
  const auto stage = make_shared_across_fork<std::atomic<int>>();
  on_processes(2, [&](const Communicator& world) {
    Rig rig(world, HostDevice::make({}));
    const Output data = rig.floats(1000, 1);
    StreamBlocker blocker(rig);
    if (rig.rank == 0) blocker.block();
    rig.stand_in()->before_launch = [&] {
      *stage = 1;
      await([&] { return *stage == 2; });
    };
    const auto call = [&] {
      const cuda::Work work = rig.gpu.after(rig.stream).all_reduce(data, data);
      if (rig.rank == 1) await([&] { return *stage == 1; }), rig.gpu.abort();
      work.wait(rig.stream);
      blocker.release();
      work.synchronize();
    };
    EXPECT_TRUE(throws(call, ErrorCode::aborted, {"rank 1 aborted"}));
    blocker.release();
    rig.drain();
    if (rig.rank == 1) *stage = 2;
    world.barrier();
    EXPECT_TRUE(rig.holds(data, 1));
  });
}

}  // namespace
}  // namespace shoal::test
