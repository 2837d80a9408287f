// How the layer coexists with the rest of a program, and with systems that lack a feature.
#include <thread>

#include "cuda/rig.hpp"
#include "shoal/interrupt.hpp"

namespace shoal::test {
namespace {

using System = OnDevice;
SHOAL_ON_BOTH_DEVICES(System);

std::size_t occurrences(const std::string& text, const std::string& word) {
  std::size_t count = 0;
  for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

// Returns what each rank has written.
std::vector<std::string> logs_of(int size,
                                 const std::function<std::shared_ptr<DeviceApi>(int)>& make) {
  Job job(size, [&](const Job::Self& self) {
    const std::shared_ptr<DeviceApi> device = make(self.rank);
    const Communicator world = self.join();
    Rig rig(world, device);
    Rig(world, device).sweep({100});
    const Output data = rig.floats(100, 1);
    rig.calls().all_reduce(data, data);
    EXPECT_TRUE(rig.holds(data, static_cast<float>(size)));
  });
  job.finish();
  std::vector<std::string> logs(size);
  for (int rank = 0; rank < size; ++rank) logs[rank] = job.log(rank);
  return logs;
}

TEST(CudaSystem, AnUnreachableGpuGetsOneWarning) {
  for (const bool reaches : {false, true}) {
    const auto logs = logs_of(2, [&](int rank) { return HostDevice::make({rank, reaches}); });
    EXPECT_EQ(occurrences(logs[0], "no peer access"), reaches ? 0 : 1) << logs[0];
    EXPECT_EQ(occurrences(logs[0], "\n"), reaches ? 0 : 1) << logs[0];
  }
}

TEST(CudaSystem, ARankWhoseStreamsCannotSignalGoesThroughTheHost) {
  for (const int staging_rank : {0, 1}) {
    const auto logs =
        logs_of(2, [&](int rank) { return HostDevice::make({.has_flags = rank != staging_rank}); });
    EXPECT_EQ(occurrences(logs[staging_rank], "cuMemHostRegister"), 1) << logs[staging_rank];
  }
}

TEST(CudaSystem, ADriverThatLacksAFeatureGoesThroughTheHost) {
  if (!has_gpu()) GTEST_SKIP() << "there is no GPU, or the build has no CUDA";
  for (const char* feature : {"host_register", "shared_memory_register", "memory_operations"}) {
    const auto is_lacking = make_shared_across_fork<std::atomic<bool>>();
    const auto logs = logs_of(2, [&](int /*rank*/) {
      setenv("STAND_IN_LACKS", feature, 1);
      *is_lacking = is_stand_in_driver();
      return DeviceApi::of(cuda::Device(0));
    });
    EXPECT_EQ(occurrences(logs[1], "cuMemHostRegister"), *is_lacking ? 1 : 0) << feature;
  }
}

// Every kind of step runs, on Shoal's threads and the caller's, while a third thread captures.
TEST_P(System, NoCallBreaksAnotherThreadsGraphCapture) {
  if (!is_real()) GTEST_SKIP() << "only a driver captures";
  on_both(2, [](Rig& rig) {
    const Output data = rig.floats(mib, 1, Allocator::driver);
    const cuda::Stream captured = rig.memory.make_stream();
    const bool captures = rig.rank == 1;
    std::atomic<int> stage = 0;
    rig.world.barrier();
    std::jthread capturer([&] {
      if (!captures) return;
      const int global_mode = 0;
      void* graph = nullptr;
      make_context_current();
      EXPECT_EQ(call_driver("cuStreamBeginCapture_v2", captured, global_mode), 0);
      stage = 1;
      await([&] { return stage == 2; });
      EXPECT_EQ(call_driver("cuStreamEndCapture", captured, &graph), 0);
    });
    await([&] { return !captures || stage == 1; });
    rig.world.barrier();
    for (const bool host_staging : {false, true}) {
      const cuda::Communicator gpu(rig.world, rig.device, {host_staging});
      const Output small = rig.floats(100, 1);
      gpu.after(rig.stream).all_reduce(small, small).synchronize();
      rig.free(small.data);
      gpu.after(rig.stream).all_reduce(data, data).wait(rig.stream);
      gpu.synchronize(rig.stream);
    }
    EXPECT_TRUE(rig.holds(data, 4));
    {
      const cuda::RelaxedCaptureMode relaxed;
      make_context_current();
      EXPECT_EQ(call_driver("cuStreamSynchronize", rig.stream), 0);
    }
    const int global_mode = 0;
    int mode = global_mode;
    EXPECT_EQ(call_driver("cuThreadExchangeStreamCaptureMode", &mode), 0);
    EXPECT_EQ(mode, global_mode);
    rig.world.barrier();
    stage = 2;
    // The rig then waits for the whole device.
    if (captures) capturer.join();
    rig.world.barrier();
  });
}

TEST(CudaSystem, ACallbackMayThrowAndMayNotBlockWheneverItRuns) {
  Job job(1, [](const Job::Self& self) {
    Rig rig(self.join(), HostDevice::make({}));
    const cuda::Work ended = rig.gpu.after(rig.stream).barrier();
    ended.synchronize();
    int runs = 0;
    for (const cuda::Work& work : {cuda::Work(), ended}) {
      work.then([&](const std::exception_ptr& /*error*/) {
        ++runs;
        EXPECT_TRUE(throws([&] { rig.calls().barrier(); }, std::nullopt, {"may not block"}));
        throw std::runtime_error("its own fault");
      });
    }
    EXPECT_EQ(runs, 2);
  });
  job.finish();
  EXPECT_EQ(occurrences(job.log(0), "callback threw: its own fault"), 2);
}

struct Interrupted {};

// Rank 0 waits for rank 1 or for its own stream, in each way that there is.
TEST_P(System, AnInterruptEndsEveryWaitAndIsToldToThePeer) {
  enum class Wait : std::uint8_t { call, work, copies, stream, completion };
  for (const Wait wait : {Wait::call, Wait::work, Wait::copies, Wait::stream, Wait::completion}) {
    Job(2, [&](const Job::Self& self) {
      const std::shared_ptr<DeviceApi> device = open();
      Rig rig(self.join(), device, {.host_staging = wait == Wait::copies});
      const Output data = rig.floats(100, 1);
      const bool peer_calls = wait != Wait::call && wait != Wait::work;
      StreamBlocker blocker(rig);
      if (rig.rank == 1) {
        const cuda::Work work =
            peer_calls ? rig.gpu.after(rig.stream).all_reduce(data, data) : cuda::Work();
        await([&] { return rig.gpu.error() != nullptr; });
        EXPECT_TRUE(
            throws([&] { rig.calls().barrier(); }, ErrorCode::aborted, {"rank 0", "interrupted"}));
        return;
      }
      blocker.block();
      set_interrupt_check([] { throw Interrupted(); });
      const auto block = [&] {
        if (wait == Wait::work) return rig.gpu.after(rig.stream).barrier().wait(rig.stream);
        if (wait == Wait::completion)
          return rig.gpu.after(rig.stream).all_reduce(data, data).synchronize();
        rig.calls().all_reduce(data, data);
        rig.gpu.synchronize(rig.stream);
      };
      EXPECT_THROW(block(), Interrupted);
      EXPECT_THROW(rig.memory.synchronize(rig.stream), Interrupted);
      set_interrupt_check(nullptr);
    }).finish();
  }
}

}  // namespace
}  // namespace shoal::test
