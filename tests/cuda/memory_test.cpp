// Device memory that other processes open, and the staging memory that calls take.
#include "cuda/rig.hpp"

namespace shoal::test {
namespace {

using DeviceMemory = OnDevice;
SHOAL_ON_BOTH_DEVICES(DeviceMemory);

// Zero on a real GPU, which cannot be asked.
int undefined_frees(const Rig& rig) {
  if (rig.stand_in() != nullptr) return static_cast<int>(rig.stand_in()->undefined_frees);
  return is_stand_in_driver() ? call_driver("stand_in_undefined_frees") : 0;
}

void on_stand_ins(int size, const std::function<void(Rig&, HostDevice&)>& body) {
  on_processes(size, [&](const Communicator& world) {
    Rig rig(world, HostDevice::make({}));
    body(rig, *rig.stand_in());
  });
}

// The buffers grow, so staging memory is freed too. Rank 0 makes no call while rank 1 frees.
TEST_P(DeviceMemory, NoMemoryIsFreedWhileAnotherProcessHasItOpen) {
  on(Ranks::processes, 2, [](Rig& rig) {
    for (int round = 0; round < 6; ++round) {
      const auto allocator = static_cast<Allocator>(round % 3);
      const std::size_t count = 100 + round * mib / 4;
      const Output in = rig.floats(count, static_cast<float>(round + rig.rank), allocator);
      const Output out = rig.floats(count, -1, allocator);
      for (int repeat = 0; repeat < 2; ++repeat) rig.calls().all_reduce(in, out);
      EXPECT_TRUE(rig.holds(out, static_cast<float>(2 * round + 1)));
      rig.free(in.data);
      rig.free(out.data);
      rig.world.barrier();
    }
    EXPECT_EQ(undefined_frees(rig), 0);
  });
}

TEST_P(DeviceMemory, AFreedAddressMayComeBack) {
  on(Ranks::processes, 2, [](Rig& rig) {
    for (int round = 0; round < 12; ++round) {
      // Small allocations share the driver's blocks.
      const std::size_t count = round < 6 || !is_real() ? 100 : mib;
      const Output in = rig.floats(count, static_cast<float>(round + rig.rank));
      const Output out = rig.floats(count, -1);
      for (int repeat = 0; repeat < 3; ++repeat) rig.calls().all_reduce(in, out);
      EXPECT_TRUE(rig.holds(out, static_cast<float>(2 * round + 1)));
      rig.free(in.data);
      rig.free(out.data);
    }
    if (is_real() || rig.rank != 0) return;
    EXPECT_EQ(rig.stand_in()->opens, 24);
    await([&] { return rig.stand_in()->closes == 24; });
  });
}

TEST(CudaMemory, FreedMemoryComesBackWithNoFurtherCall) {
  on_stand_ins(2, [](Rig& rig, HostDevice& device) {
    for (const Allocator allocator : {Allocator::shoal, Allocator::driver}) {
      const Output data(rig.allocate(33 * mib, allocator), 33 * mib, DataType::uint8);
      rig.rank == 0 ? rig.calls().recv(data, 1) : rig.calls().send(data, 0);
      rig.gpu.synchronize(rig.stream);
      // Only the driver's memory is staged.
      const bool is_staged = rig.rank == 1 && allocator == Allocator::driver;
      EXPECT_TRUE(is_staged || device.bytes_in_use < 34 * mib);
      rig.free(data.data);
      await([&] { return device.bytes_in_use < mib; });
      rig.world.barrier();
    }
  });
}

TEST(CudaMemory, AStoppedImporterDelaysAFreeButHoldsNobodyUp) {
  const auto stage = make_shared_across_fork<std::atomic<int>>();
  Job job(2, [&](const Job::Self& self) {
    const Communicator world = self.join();
    const auto device = HostDevice::make({});
    {
      Rig rig(world, device);
      const Output data = rig.floats(1000, 1);
      rig.calls().all_reduce(data, data);
      EXPECT_TRUE(rig.holds(data, 2));
      ++*stage;
      await([&] { return *stage >= (rig.rank == 0 ? 4 : 3); });
    }
    if (self.rank == 0) return;
    EXPECT_EQ(device->bytes_in_use, 4000);
    *stage = 4;
    await([&] { return device->bytes_in_use == 0; });
    EXPECT_EQ(device->undefined_frees, 0);
  });
  await([&] { return *stage == 2; });
  job.stop(0);
  *stage = 3;
  await([&] { return *stage == 4; });
  job.resume(0);
  job.finish();
}

TEST(CudaMemory, WithNoRoomToStageACallGoesThroughTheHost) {
  on_stand_ins(2, [](Rig& rig, HostDevice& device) {
    const Output data = rig.floats(1000, 1, Allocator::driver);
    device.largest_allocation = mib;
    rig.calls().all_reduce(data, data);
    EXPECT_TRUE(rig.holds(data, 2));

    const Output larger(rig.allocate(mib, Allocator::driver), mib, DataType::uint8);
    device.largest_allocation = 4 * mib;
    const Output all(rig.allocate(4 * mib, Allocator::driver), 2 * mib, DataType::uint8);
    device.largest_allocation = mib;
    if (rig.rank == 1) device.largest_pinned_allocation = mib;
    EXPECT_TRUE(throws([&] { rig.calls().all_gather(larger, all); }, ErrorCode::system,
                       {"all_gather #2", "rank 1 failed", "out of memory"}));
  });
}

// Rank 0's first stream goes on only after the second call, which may thus not wait for the first.
TEST_P(DeviceMemory, StagingTiesNoStreamToAnother) {
  on(Ranks::processes, 2, [](Rig& first) {
    Rig second(first.world, first.device);
    const Output a = first.floats(100, 1, Allocator::driver);
    const Output b = second.floats(100, 2, Allocator::driver);
    StreamBlocker blocker(first);
    first.calls().all_reduce(a, a);
    second.calls().all_reduce(b, b);
    first.drain();
    if (first.rank == 0) blocker.block();
    first.calls().all_reduce(a, a);
    second.calls().all_reduce(b, b);
    EXPECT_TRUE(second.holds(b, 8));
    blocker.release();
    EXPECT_TRUE(first.holds(a, 4));
  });
}

}  // namespace
}  // namespace shoal::test
