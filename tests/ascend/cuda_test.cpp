// What SHOAL_DEVICE=cuda must do besides the other tests that cuda_tests.cmake runs with it.
// These use only device memory, and hold on the CPU too.
#include "ascend/rig.hpp"

namespace shoal::test {
namespace {

void all_reduce_in_place(void* data, std::size_t count, const Npu& npu, aclrtStream stream) {
  ok(HcclAllReduce(data, data, count, int32, HCCL_REDUCE_SUM, npu.comm, stream));
}

TEST(DeviceMemory, CallsKeepTheirOrderAndTheirArraysWhileAStreamIsHeld) {
  const Npus npus(2);
  aclrtEvent sync_event = nullptr;
  ok(aclrtCreateEventWithFlag(&sync_event, ACL_EVENT_SYNC));
  aclrtStream held = new_stream();
  ok(aclrtStreamWaitEvent(held, sync_event));
  const std::array data{DeviceInts({1, 2, 0, 0}), DeviceInts({10, 30, 0, 0})};
  for (const Npu& npu : npus) {
    const DeviceInts& own = data[npu.rank];
    all_reduce_in_place(own.at(0), 1, npu, npu.rank == 0 ? held : npu.stream);
    ok(HcclAllReduce(own.at(1), own.at(1), 1, int32, HCCL_REDUCE_MAX, npu.comm, npu.stream));
    std::vector<std::uint64_t> numbers = {1, 1, 0, 1, 2, 3};
    ok(HcclAlltoAllV(own, &numbers[0], &numbers[2], int32, own, &numbers[0], &numbers[4], int32,
                     npu.comm, npu.stream));
    numbers.assign(6, 99);
  }
  EXPECT_EQ(aclrtSynchronizeStreamWithTimeout(npus[0].stream, 5), ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
  ok(aclrtRecordEvent(sync_event, new_stream()));
  for (const Npu& npu : npus) npu.synchronize();
  EXPECT_TRUE(data[0].read() == Ints({11, 30, 11, 11}) && data[1].read() == Ints({11, 30, 30, 30}));
}

TEST(DeviceMemory, WorkOutlivesItsStreamAndCommunicator) {
  Npus(3).on_threads([](const Npu& npu) {
    const DeviceInts data(values_of(npu.rank, 1000));
    if (npu.rank == 2) sleep_for(20ms);
    all_reduce_in_place(data, 1000, npu, npu.stream);
    ok(npu.rank == 0 ? aclrtDestroyStream(npu.stream) : HcclCommDestroy(npu.comm));
    ok(aclrtSynchronizeDevice());
    EXPECT_TRUE(data.read() == sum_of({0, 1, 2}, 1000));
  });
}

TEST(DeviceMemory, DestroyingAStreamThatTimedOutAbortsItsCalls) {
  const Npus npus(2);
  // Too large for the CPU to send before its receiver has come.
  const Ints zeros(300'000);
  const std::array data{DeviceInts(zeros), DeviceInts(zeros)};
  const DeviceInts later({1, 2});
  all_reduce_in_place(data[0], zeros.size(), npus[0], npus[0].stream);
  ok(aclrtMemsetAsync(later, 8, 0, 8, npus[0].stream));
  EXPECT_NE(aclrtSynchronizeStreamWithTimeout(npus[0].stream, 5), ACL_SUCCESS);
  ok(aclrtDestroyStream(npus[0].stream));
  all_reduce_in_place(data[1], zeros.size(), npus[1], npus[1].stream);
  refused(aclrtSynchronizeStream(npus[1].stream), ACL_ERROR_INTERNAL_ERROR, {"rank 0", "aborted"});
  EXPECT_TRUE(later.read() == Ints({1, 2}));
}

// Rank 0's call is skipped because the event that its stream waits for is destroyed, or can only be
// recorded after that wait.
TEST(DeviceMemory, ASkippedCallFailsItsPeersAndTheWorkBeforeItHasEnded) {
  for (const bool is_ring : {false, true}) {
    const Npus npus(2);
    aclrtEvent sync_event = nullptr;
    ok(aclrtCreateEventWithFlag(&sync_event, ACL_EVENT_SYNC));
    const Ints zeros(300'000);
    const std::array data{DeviceInts(zeros), DeviceInts(zeros)};
    const DeviceInts filled(zeros);
    ok(aclrtMemsetAsync(filled, filled.bytes(), 0xFF, filled.bytes(), npus[0].stream));
    ok(aclrtStreamWaitEvent(npus[0].stream, sync_event));
    all_reduce_in_place(data[0], zeros.size(), npus[0], npus[0].stream);
    all_reduce_in_place(data[1], zeros.size(), npus[1], npus[1].stream);
    if (is_ring) ok(aclrtRecordEvent(sync_event, npus[0].stream));
    ok(aclrtDestroyEvent(sync_event));
    refused(aclrtSynchronizeStream(npus[0].stream),
            is_ring ? ACL_ERROR_RT_STREAM_SYNC_TIMEOUT : ACL_ERROR_INTERNAL_ERROR,
            {is_ring ? "ring" : "destroyed"});
    EXPECT_TRUE(filled.read() == Ints(zeros.size(), -1));
    refused(aclrtSynchronizeStream(npus[1].stream), ACL_ERROR_INTERNAL_ERROR,
            {"rank 0", "aborted"});
  }
}

// The barrier keeps the stream busy, so only the event can make it wait for the fills.
TEST(DeviceMemory, AnEventIsReachedOnlyWhenTheWorkBeforeItHasEnded) {
  const Npus npus(2);
  aclrtEvent filled = nullptr;
  ok(aclrtCreateEvent(&filled));
  const DeviceInts data(Ints(1 << 20));
  for (int value = 0xF0; value <= 0xFF; ++value) {
    ok(aclrtMemsetAsync(data, data.bytes(), value, data.bytes(), npus[0].stream));
  }
  ok(aclrtRecordEvent(filled, npus[0].stream));
  ok(HcclBarrier(npus[0].comm, npus[0].stream));
  ok(aclrtSynchronizeEvent(filled));
  EXPECT_TRUE(data.read() == Ints(1 << 20, -1));
  ok(HcclBarrier(npus[1].comm, npus[1].stream));
  for (const Npu& npu : npus) npu.synchronize();
  ok(aclrtDestroyEvent(filled));
}

TEST(DeviceMemory, IsAllThatAGpuTakes) {
  const char* device = std::getenv("SHOAL_DEVICE");
  const bool is_gpu = device != nullptr && device == std::string("cuda");
  const Npus npus(1);
  Ints host(4);
  const int code = HcclAllReduce(host.data(), host.data(), 4, int32, HCCL_REDUCE_SUM, npus[0].comm,
                                 npus[0].stream);
  is_gpu ? refused(code, HCCL_E_PARA, {"host memory", "aclrtMalloc"}) : ok(code);
  check_all_reduce(npus[0].comm, npus[0].stream, {0});
}

}  // namespace
}  // namespace shoal::test
