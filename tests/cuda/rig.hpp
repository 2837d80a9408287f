// Runs one test on a real GPU and on its stand-in, with ranks as threads and as processes.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "cuda/stand_in/host_device.hpp"
#include "shoal/cuda.hpp"
#include "support/ranks.hpp"

namespace shoal::test {

using detail::gpu::DeviceApi;

enum class Hardware : bool { host, gpu };
enum class Ranks : bool { threads, processes };
// Where a buffer comes from: `cuda::Device`, the driver as by `cudaMalloc`, or a pool.
enum class Allocator : std::uint8_t { shoal, driver, pool };

// Asks in a child process, since one that has started the driver cannot fork ranks.
bool has_gpu();

// A function of the real driver, for what `DeviceApi` does not offer.
void* driver_function(const char* name);
template <class... Arguments>
int call_driver(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(driver_function(name))(arguments...);
}

void make_context_current();
bool is_stand_in_driver();

// One rank's GPU communicator, stream and buffers.
class Rig {
 public:
  Rig(const Communicator& world, std::shared_ptr<DeviceApi> device,
      const cuda::Options& options = {});
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig();

  // Null on a real GPU.
  HostDevice* stand_in() const { return dynamic_cast<HostDevice*>(device.get()); }
  cuda::StreamCalls calls() const { return gpu.on(stream); }

  // These last until `free`, or as long as the rig.
  std::byte* allocate(std::size_t bytes, Allocator allocator = Allocator::shoal);
  Output floats(std::size_t count, float value, Allocator allocator = Allocator::shoal);
  void free(void* buffer);
  // Waits for all streams.
  void drain() const;
  // Both wait for the stream.
  void copy(const void* from, void* to, std::size_t bytes) const;
  testing::AssertionResult holds(Output floats, float value) const;

  // Makes the call on copies of the trial's buffers, at the same alignment, and checks it. The seed
  // chooses the kind of each buffer's memory, and whether the call is asynchronous.
  void run(const Case& what);
  // Runs every collective, in and out of place, aligned and not, with each of these counts.
  void sweep(std::initializer_list<std::size_t> counts, Floats floats = Floats::any);

  const Communicator world;
  const int rank;
  const int size;
  const std::shared_ptr<DeviceApi> device;
  const cuda::Device memory;
  const cuda::Communicator gpu;
  cuda::Stream stream;

 private:
  std::map<std::byte*, Allocator> allocations_;
  std::array<std::byte*, 3> arenas_{};
};

// Holds back a stream from `block` until `release`. Making and destroying it may wait for the
// device.
class StreamBlocker {
 public:
  explicit StreamBlocker(const Rig& rig);
  StreamBlocker(const StreamBlocker&) = delete;
  StreamBlocker& operator=(const StreamBlocker&) = delete;
  ~StreamBlocker();

  void block();
  void release() { *word_ = epoch_; }

 private:
  const Rig& rig_;
  std::shared_ptr<void> page_;
  std::atomic<std::uint32_t>* word_;
  std::byte* address_;
  std::uint32_t epoch_ = 0;
};

class OnDevice : public testing::TestWithParam<Hardware> {
 protected:
  void SetUp() override;
  static bool is_real() { return GetParam() == Hardware::gpu; }
  static std::shared_ptr<DeviceApi> open();

  // Runs `body` in a process that may start the driver.
  static void in_driver_process(const std::function<void()>& body);
  static void on(Ranks kind, int size, const std::function<void(Rig&)>& body,
                 const Options& options = {});
  static void on_both(int size, const std::function<void(Rig&)>& body, const Options& options = {});
  // Runs ranks as processes with TCP forced.
  static void across_hosts(int size, const std::function<void(Rig&)>& body);
};

#define SHOAL_ON_BOTH_DEVICES(suite)                                                    \
  INSTANTIATE_TEST_SUITE_P(Cuda, suite, testing::Values(Hardware::host, Hardware::gpu), \
                           testing::PrintToStringParamName())

void PrintTo(Hardware hardware, std::ostream* stream);

}  // namespace shoal::test
