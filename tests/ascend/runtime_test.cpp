// Devices, contexts, streams, events and memory.
#include <acl/acl_prof.h>

#include <cstring>

#include "ascend/rig.hpp"

namespace shoal::test {
namespace {

constexpr int invalid = ACL_ERROR_INVALID_PARAM;
constexpr int unusable = ACL_ERROR_RT_PARAM_INVALID;
constexpr int no_context = ACL_ERROR_RT_CONTEXT_NULL;
constexpr int timed_out = ACL_ERROR_RT_STREAM_SYNC_TIMEOUT;

aclrtEvent new_event(std::uint32_t flag) {
  aclrtEvent event = nullptr;
  ok(aclrtCreateEventWithFlag(&event, flag));
  return event;
}

bool is_complete(aclrtEvent event) {
  aclrtEventRecordedStatus status{};
  ok(aclrtQueryEventStatus(event, &status));
  return status == ACL_EVENT_RECORDED_STATUS_COMPLETE;
}

bool is_held_up(aclrtStream stream) {
  return aclrtSynchronizeStreamWithTimeout(stream, 5) == timed_out;
}

TEST(Acl, IsInitializedOnceAndChecksItsSettings) {
  for (const char* name : {"SHOAL_DEVICE", "SHOAL_DEVICE_COUNT", "SHOAL_SOC"}) {
    const Variable misspelt(name, "x");
    refused(aclInit(nullptr), invalid, {"aclInit", name});
  }
  ok(aclInit(nullptr));
  refused(aclInit(""), ACL_ERROR_REPEAT_INITIALIZE, {"already"});
  ok(aclFinalize());
  ok(aclInit(nullptr));
  ok(aclFinalize());

  std::uint32_t count = 0;
  ok(aclrtGetDeviceCount(&count));
  EXPECT_EQ(count, 8);
  const Variable fewer("SHOAL_DEVICE_COUNT", "3");
  const Variable chip("SHOAL_SOC", "Ascend950");
  EXPECT_STREQ(aclrtGetSocName(), "Ascend950");
  for (const int id : {-1, 3})
    refused(aclrtSetDevice(id), ACL_ERROR_RT_INVALID_DEVICEID, {"0 to 2"});
}

TEST(Acl, TheCurrentDeviceAndTheLastErrorBelongToTheThread) {
  int id = -1;
  void* handle = nullptr;
  refused(aclrtGetDevice(&id), no_context, {"aclrtSetDevice"});
  refused(aclrtCreateStream(&handle), no_context);
  refused(aclrtMalloc(&handle, 8, ACL_MEM_MALLOC_HUGE_FIRST), no_context);
  ok(aclrtSetDevice(2));
  aclrtStream stream = new_stream();
  in_parallel(1, [](int /*thread*/) {
    int own = -1;
    EXPECT_STREQ(aclGetRecentErrMsg(), "");
    refused(aclrtGetDevice(&own), no_context);
    ok(aclrtSetDevice(2));
    ok(aclrtResetDevice(2));
    refused(aclrtGetDevice(&own), no_context);
  });
  ok(aclrtGetDevice(&id));
  EXPECT_EQ(id, 2);
  ok(aclrtMemsetAsync(&id, 4, 0, 4, stream));
  ok(aclrtResetDevice(2));
  refused(aclrtSynchronizeDevice(), no_context);
  refused(aclrtMemsetAsync(&id, 4, 0, 4, stream), unusable, {"reset"});
  ok(aclrtDestroyStream(stream));
}

TEST(Acl, ContextsPassBetweenThreadsAndLapseWhenDestroyed) {
  aclrtContext context = nullptr;
  aclrtContext current = nullptr;
  ok(aclrtSetDevice(0));
  ok(aclrtGetCurrentContext(&current));
  refused(aclrtDestroyContext(current), unusable, {"default"});
  ok(aclrtCreateContext(&context, 5));
  ok(aclrtGetCurrentContext(&current));
  EXPECT_EQ(current, context);
  in_parallel(1, [&](int /*thread*/) {
    int id = -1;
    ok(aclrtSetCurrentContext(context));
    ok(aclrtGetDevice(&id));
    EXPECT_EQ(id, 5);
    ok(aclrtDestroyContext(context));
  });
  refused(aclrtGetCurrentContext(&current), no_context);
  refused(aclrtSetCurrentContext(context), unusable, {"context", "destroyed"});
  ok(aclrtResetDevice(0));
}

class Runtime : public testing::Test {
 protected:
  void SetUp() override {
    ok(aclrtSetDevice(0));
    stream = new_stream();
    ok(aclrtCreateStreamWithConfig(&other, 0, ACL_STREAM_FAST_LAUNCH));
    sync_event = new_event(ACL_EVENT_SYNC);
  }
  ~Runtime() override {
    aclrtDestroyEvent(sync_event);
    aclrtResetDevice(0);
  }
  aclrtStream stream = nullptr;
  aclrtStream other = nullptr;
  aclrtEvent sync_event = nullptr;
};

TEST_F(Runtime, CopiesAndFillsKeepTheirOrderWhateverTheirSize) {
  for (const std::size_t count : {3, 1 << 18}) {
    const Ints source = values_of(0, count);
    const DeviceInts first{Ints(count)};
    const DeviceInts second{Ints(count)};
    const std::size_t bytes = first.bytes();
    void* pinned = nullptr;
    ok(aclrtMallocHost(&pinned, bytes));
    ok(aclrtStreamWaitEvent(stream, sync_event));
    ok(aclrtMemcpyAsync(first, bytes, source.data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE, stream));
    ok(aclrtMemcpyAsync(second, bytes, first, bytes, ACL_MEMCPY_DEVICE_TO_DEVICE, stream));
    ok(aclrtMemsetAsync(first, bytes, 0xFF, bytes, stream));
    ok(aclrtMemcpyAsync(pinned, bytes, second, bytes, ACL_MEMCPY_DEFAULT, stream));
    EXPECT_TRUE(is_held_up(stream) && second.read() == Ints(count));
    ok(aclrtRecordEvent(sync_event, nullptr));
    ok(aclrtSynchronizeDevice());
    EXPECT_EQ(std::memcmp(pinned, source.data(), bytes), 0);
    EXPECT_TRUE(first.read() == Ints(count, -1));
    ok(aclrtMemset(first, bytes, 0, bytes));
    EXPECT_TRUE(first.read() == Ints(count));
    ok(aclrtResetEvent(sync_event, stream));
    ok(aclrtFreeHost(pinned));
  }
}

TEST_F(Runtime, EventsOrderStreamsAndTellTheTime) {
  aclrtEvent start = nullptr;
  ok(aclrtCreateEvent(&start));
  aclrtEvent end = new_event(ACL_EVENT_TIME_LINE);
  float ms = 0;
  EXPECT_FALSE(is_complete(end));
  ok(aclrtStreamWaitEvent(other, end));
  ok(aclrtSynchronizeStream(other));
  refused(aclrtEventElapsedTime(&ms, start, end), unusable, {"start", "recorded"});

  ok(aclrtRecordEvent(start, stream));
  ok(aclrtStreamWaitEvent(stream, sync_event));
  ok(aclrtRecordEvent(end, stream));
  ok(aclrtStreamWaitEvent(other, end));
  EXPECT_TRUE(is_held_up(other) && is_complete(start) && !is_complete(end));
  refused(aclrtEventElapsedTime(&ms, start, end), unusable, {"end", "completed"});
  ok(aclrtRecordEvent(sync_event, nullptr));
  ok(aclrtSynchronizeEvent(end));
  ok(aclrtSynchronizeStreamWithTimeout(other, -1));
  ok(aclrtEventElapsedTime(&ms, start, end));
  EXPECT_TRUE(ms >= 5 && ms < 60'000) << ms;
  ok(aclrtResetEvent(end, stream));
  EXPECT_FALSE(is_complete(end));
}

TEST_F(Runtime, EachWaitAndResetOfASyncEventTakesARecordOfItsOwn) {
  Ints cells(3);
  for (int& cell : cells) {
    ok(aclrtStreamWaitEvent(stream, sync_event));
    ok(aclrtResetEvent(sync_event, stream));
    ok(aclrtMemsetAsync(&cell, 4, 0xFF, 4, stream));
  }
  for (std::size_t done = 0; done < cells.size(); ++done) {
    EXPECT_TRUE(is_held_up(stream));
    EXPECT_EQ(std::accumulate(cells.begin(), cells.end(), 0), -done);
    ok(aclrtRecordEvent(sync_event, other));
  }
  ok(aclrtSynchronizeStream(stream));
  EXPECT_EQ(cells, Ints(3, -1));
}

TEST_F(Runtime, AnAbortedStreamsWaitAndResetTakeNoRecord) {
  ok(aclrtStreamWaitEvent(other, sync_event));
  ok(aclrtResetEvent(sync_event, other));
  EXPECT_TRUE(is_held_up(other));
  ok(aclrtDestroyStream(other));

  ok(aclrtStreamWaitEvent(stream, sync_event));
  EXPECT_TRUE(is_held_up(stream));
  ok(aclrtRecordEvent(sync_event, nullptr));
  ok(aclrtSynchronizeStreamWithTimeout(stream, 5000));
  EXPECT_TRUE(is_complete(sync_event));
}

TEST_F(Runtime, AWaitForAnEventThatNeverComesEnds) {
  unsetenv("SHOAL_TIMEOUT");
  const Variable timeout("HCCL_EXEC_TIMEOUT", "0.05");
  ok(aclrtStreamWaitEvent(stream, sync_event));
  refused(aclrtSynchronizeStream(stream), timed_out, {"0.05 s", "event", "recorded"});
  ok(aclrtStreamWaitEvent(other, sync_event));
  ok(aclrtDestroyEvent(sync_event));
  refused(aclrtSynchronizeDevice(), ACL_ERROR_INTERNAL_ERROR, {"destroyed"});
  ok(aclrtSynchronizeDevice());
}

TEST_F(Runtime, AWaitForAnEventThatComesAfterItEnds) {
  ok(aclrtStreamWaitEvent(stream, sync_event));
  ok(aclrtRecordEvent(sync_event, stream));
  refused(aclrtSynchronizeStreamWithTimeout(stream, 5000), timed_out, {"ring"});
  ok(aclrtSynchronizeDevice());
}

TEST_F(Runtime, FreedMemoryIsKeptWhileAStreamUsesIt) {
  const Ints source = values_of(0, 1000);
  Ints copy(1000);
  void* pinned = nullptr;
  ok(aclrtMallocHost(&pinned, 4000));
  ok(aclrtStreamWaitEvent(stream, sync_event));
  {
    const DeviceInts data(source);
    ok(aclrtMemcpyAsync(pinned, 4000, data, 4000, ACL_MEMCPY_DEVICE_TO_HOST, stream));
    ok(aclrtMemcpyAsync(copy.data(), 4000, pinned, 4000, ACL_MEMCPY_HOST_TO_HOST, stream));
    ok(aclrtFreeHost(pinned));
  }
  const DeviceInts next_allocation(Ints(1000, -1));
  ok(aclrtRecordEvent(sync_event, other));
  ok(aclrtSynchronizeStream(stream));
  EXPECT_EQ(copy, source);
}

TEST_F(Runtime, RefusesBadArgumentsAndHandles) {
  const DeviceInts data(Ints(4));
  Ints host(8);
  void* pointer = nullptr;
  std::size_t free = 0;
  std::size_t total = 0;
  constexpr auto policy = ACL_MEM_MALLOC_HUGE_ONLY_P2P;
  constexpr auto up = ACL_MEMCPY_HOST_TO_DEVICE;
  for (const int code :
       {aclrtMalloc(nullptr, 8, policy), aclrtMallocHost(nullptr, 8), aclrtFree(nullptr),
        aclrtFreeHost(nullptr), aclrtMemcpy(nullptr, 8, host.data(), 8, up),
        aclrtMemcpy(data, 8, nullptr, 8, up), aclrtMemset(nullptr, 8, 0, 8),
        aclrtGetMemInfo(ACL_HBM_MEM, nullptr, &total), aclrtCreateStream(nullptr),
        aclrtDestroyStream(nullptr), aclrtCreateEvent(nullptr), aclrtRecordEvent(nullptr, stream),
        aclrtQueryEventStatus(sync_event, nullptr),
        aclrtEventElapsedTime(nullptr, sync_event, sync_event), aclrtGetDevice(nullptr),
        aclrtGetDeviceCount(nullptr), aclrtCreateContext(nullptr, 0),
        aclrtSetCurrentContext(nullptr), aclrtGetCurrentContext(nullptr)}) {
    refused(code, invalid, {"null"});
  }
  refused(aclrtMalloc(&pointer, 0, policy), invalid, {"size"});
  refused(aclrtMalloc(&pointer, SIZE_MAX, policy), ACL_ERROR_RT_MEMORY_ALLOCATION, {"cannot get"});
  refused(aclrtMalloc(&pointer, 8, static_cast<aclrtMemMallocPolicy>(6)), invalid, {"Policy"});
  refused(aclrtMemcpy(data, 8, data, 8, static_cast<aclrtMemcpyKind>(5)), invalid, {"Kind"});
  refused(aclrtGetMemInfo(static_cast<aclrtMemAttr>(7), &free, &total), invalid, {"Attr"});
  refused(aclrtCreateEventWithFlag(&pointer, 0x100), invalid, {"flag"});
  refused(aclrtSetStreamFailureMode(stream, 2), invalid, {"mode"});
  refused(aclrtSynchronizeStreamWithTimeout(stream, -2), invalid, {"timeout"});

  refused(aclrtMemcpy(data, 8, host.data(), 9, up), unusable, {"aclrtMemcpy", "9 bytes", "8"});
  refused(aclrtMemsetAsync(data, 8, 1, 9, stream), unusable, {"9 bytes"});
  refused(aclrtMemcpyAsync(data.at(1), 32, host.data(), 16, up, stream), unusable, {"only 12"});
  refused(aclrtMemcpy(host.data(), 32, data, 17, ACL_MEMCPY_DEFAULT), unusable, {"source", "16"});
  refused(aclrtFree(host.data()), unusable, {"aclrtMalloc"});
  refused(aclrtFree(data.at(1)), unusable);
  refused(aclrtFreeHost(data), unusable, {"aclrtMallocHost"});
  ok(aclrtMalloc(&pointer, 8, policy));
  ok(aclrtFree(pointer));
  refused(aclrtFree(pointer), unusable, {"already freed"});
  EXPECT_EQ(data.read(), Ints(4));

  ok(aclrtDestroyStream(other));
  new_stream();
  for (void* wrong : {other, sync_event, static_cast<void*>(&free)}) {
    refused(aclrtSynchronizeStream(wrong), unusable, {"not a valid stream"});
    refused(aclrtDestroyStream(wrong), unusable);
  }
  refused(aclrtStreamWaitEvent(stream, stream), unusable, {"not a valid event"});
  ok(aclrtGetMemInfo(ACL_HBM_MEM, &free, &total));
  EXPECT_TRUE(0 < free && free <= total);
}

TEST(Acl, WhatIsNotSupportedSaysSo) {
  EXPECT_EQ(aclprofCreateConfig(nullptr, 0, ACL_AICORE_PIPE_UTILIZATION, nullptr, 0), nullptr);
  for (const int code : {aclprofInit("", 0), aclprofStart(nullptr), aclprofStop(nullptr),
                         aclprofDestroyConfig(nullptr), aclprofFinalize()}) {
    refused(code, ACL_ERROR_API_NOT_SUPPORT, {"profiling"});
  }
}

}  // namespace
}  // namespace shoal::test
