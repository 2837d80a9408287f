// Bad arguments, ranks that disagree or never come, and a chip's limits.
#include <cstring>
#include <thread>

#include "ascend/rig.hpp"

namespace shoal::test {
namespace {

constexpr HcclReduceOp sum = HCCL_REDUCE_SUM;

HcclResult async_error(HcclComm comm) {
  HcclResult error = HCCL_E_RESERVED;
  ok(HcclGetCommAsyncError(comm, &error));
  return error;
}

TEST(HcclFailures, BadArgumentsAreRefusedAndChangeNothing) {
  const Npus npus(2);
  const auto [rank, size, comm, stream, context] = npus[0];
  const DeviceInts data(Ints(8));
  const std::uint64_t ones[] = {1, 1, 1, 1};
  std::uint32_t number = 0;
  for (const int code :
       {HcclAllReduce(nullptr, data, 1, int32, sum, comm, stream),
        HcclAllReduce(data, data, 1, int32, sum, nullptr, stream),
        HcclReduce(data, nullptr, 1, int32, sum, 0, comm, stream),
        HcclScatter(nullptr, data, 1, int32, 0, comm, stream),
        HcclAllGatherV(data, 1, data, nullptr, ones, int32, comm, stream),
        HcclReduceScatterV(data, ones, nullptr, data, 1, int32, sum, comm, stream),
        HcclAlltoAllVC(data, nullptr, int32, data, int32, comm, stream),
        HcclAlltoAllVC(data, ones, int32, nullptr, int32, comm, stream),
        HcclBatchSendRecv(nullptr, 1, comm, stream), HcclGetRankId(comm, nullptr),
        HcclGetRankSize(nullptr, &number), HcclGetCommName(comm, nullptr),
        HcclGetCommAsyncError(comm, nullptr), HcclCommDestroy(nullptr), HcclGetRootInfo(nullptr)}) {
    refused(code, HCCL_E_PTR, {"null"});
  }
  constexpr int bad = HCCL_E_PARA;
  refused(HcclBroadcast(data, 1, HCCL_DATA_TYPE_RESERVED, 0, comm, stream), bad, {"HcclDataType"});
  refused(HcclBroadcast(data, 1, HcclDataType(13), 0, comm, stream), bad, {"13 is not a valid"});
  refused(HcclBroadcast(data, 1, static_cast<HcclDataType>(-1), 0, comm, stream), bad);
  refused(HcclAllReduce(data, data, 1, int32, HCCL_REDUCE_RESERVED, comm, stream), bad, {"Op"});
  refused(HcclBroadcast(data, 1, int32, 2, comm, stream), bad, {"HcclBroadcast", "root is rank 2"});
  refused(HcclRecv(data, 1, int32, UINT32_MAX, comm, stream), bad, {"source"});
  refused(HcclAllGather(data, data, UINT64_MAX, int32, comm, stream), bad, {"negative"});
  refused(HcclAllGather(data, data, 5, int32, comm, stream), bad, {"receive buffer", "40", "32"});
  refused(HcclAllReduce(data, data.at(1), 4, int32, sum, comm, stream), bad, {"overlap"});
  refused(HcclAlltoAll(data, 1, int32, data, 2, int32, comm, stream), bad, {"recvCount"});
  refused(HcclAlltoAll(data, 1, int32, data, 1, HCCL_DATA_TYPE_FP32, comm, stream), bad,
          {"int32", "float32"});
  HcclSendRecvItem item{HCCL_SEND_RECV_RESERVED, data, 1, int32, 1};
  refused(HcclBatchSendRecv(&item, 1, comm, stream), bad, {"HcclSendRecvType"});
  refused(HcclBarrier(stream, stream), bad, {"not a valid communicator"});
  refused(HcclBarrier(comm, comm), bad, {"not a valid stream"});
  refused(HcclSetConfig(HCCL_CONFIG_RESERVED, {1}), bad);
  refused(HcclSetConfig(HCCL_DETERMINISTIC, {3}), bad);
  refused(HcclAllReduce(data, data, 1, HCCL_DATA_TYPE_INT128, sum, comm, stream),
          HCCL_E_NOT_SUPPORT, {"int128"});
  refused(HcclReduceScatter(data, data, 1, HCCL_DATA_TYPE_FP8E5M2, sum, comm, stream),
          HCCL_E_NOT_SUPPORT, {"fp8e5m2"});
  EXPECT_STREQ(HcclGetErrorString(HCCL_E_TIMEOUT), "timeout");
  EXPECT_STREQ(HcclGetErrorString(HCCL_E_RESERVED), "unknown error");

  npus.on_threads([](const Npu& npu) { check_all_reduce(npu.comm, npu.stream, {0, 1}); });
  ok(HcclCommDestroy(comm));
  refused(HcclCommDestroy(comm), bad, {"destroyed"});
}

TEST(HcclFailures, ABadStartIsRefused) {
  HcclRootInfo root{};
  HcclComm comm = nullptr;
  HcclCommConfig config{};
  constexpr int bad = HCCL_E_PARA;
  refused(HcclCommInitRootInfo(2, &root, 0, &comm), bad, {"root info"});
  ok(HcclGetRootInfo(&root));
  refused(HcclCommInitRootInfo(2, &root, 2, &comm), bad, {"no rank 2"});
  refused(HcclCommInitRootInfo(0, &root, 0, &comm), bad, {"size"});
  refused(HcclCommInitRootInfo(1, nullptr, 0, &comm), HCCL_E_PTR);
  refused(HcclCommInitRootInfo(1, &root, 0, nullptr), HCCL_E_PTR);
  refused(HcclCommInitRootInfoConfig(1, &root, 0, nullptr, &comm), HCCL_E_PTR, {"config"});
  refused(HcclCommInitRootInfoConfig(1, &root, 0, &config, &comm), bad, {"HcclCommConfigInit"});
  config = config_named(std::string(128, 'x'));
  refused(HcclCommInitRootInfoConfig(1, &root, 0, &config, &comm), bad, {"hcclCommName"});
  {
    unsetenv("SHOAL_TIMEOUT");
    const Variable timeout("HCCL_CONNECT_TIMEOUT", "0.05");
    refused(HcclCommInitRootInfo(2, &root, 0, &comm), HCCL_E_TIMEOUT, {"0.05 s", "rank 1"});
  }

  const Folder folder;
  const std::string table = folder.path("ranks.json");
  refused(HcclCommInitClusterInfo(nullptr, 0, &comm), HCCL_E_PTR, {"RANK_TABLE_FILE"});
  refused(HcclCommInitClusterInfo(table.c_str(), 0, &comm), HCCL_E_OPEN_FILE_FAILURE, {table});
  write_file(table, R"({"version": "2.0"})");
  refused(HcclCommInitClusterInfo(table.c_str(), 0, &comm), bad, {"2.0"});
  int devices[] = {1, 1, 8};
  refused(HcclCommInitAll(2, devices, &comm), bad, {"twice"});
  refused(HcclCommInitAll(1, devices + 2, &comm), bad, {"no device 8"});
  refused(HcclCommInitAll(0, devices, &comm), bad, {"ndev"});

  const Npus npus(3);
  HcclComm parent = npus[0].comm;
  config = config_named();
  std::uint32_t ranks[] = {3, 0, 0, 1, 2};
  refused(HcclCreateSubCommConfig(&parent, 2, ranks, 1, 1, &config, &comm), bad, {"rank 3"});
  refused(HcclCreateSubCommConfig(&parent, 2, ranks + 1, 1, 0, &config, &comm), bad, {"twice"});
  refused(HcclCreateSubCommConfig(&parent, 2, ranks + 2, 1, 2, &config, &comm), bad, {"rankNum"});
  refused(HcclCreateSubCommConfig(&parent, 2, ranks + 3, 1, 0, &config, &comm), bad, {"members"});
  EXPECT_EQ(comm, nullptr);
}

TEST(HcclFailures, AMismatchIsReportedAndTheStreamGoesOnUnlessToldToStop) {
  Npus(2).on_threads([](const Npu& npu) {
    if (npu.rank == 1) ok(aclrtSetStreamFailureMode(npu.stream, ACL_STOP_ON_FAILURE));
    const DeviceInts data(Ints(8));
    EXPECT_EQ(async_error(npu.comm), HCCL_SUCCESS);
    ok(HcclAllReduce(data, data, 7 + npu.rank, int32, sum, npu.comm, npu.stream));
    for (int again = 0; again < 2; ++again) {
      refused(aclrtSynchronizeStream(npu.stream), ACL_ERROR_RT_PARAM_INVALID,
              {"7 x int32", "8 x int32"});
    }
    refused(async_error(npu.comm), HCCL_E_PARA, {"7 x int32"});
    ok(aclrtMemsetAsync(data, 32, 0xFF, 32, npu.stream));
    EXPECT_EQ(aclrtSynchronizeStream(npu.stream) == ACL_SUCCESS, npu.rank == 0);
    EXPECT_EQ(data.read() == Ints(8, -1), npu.rank == 0);
  });
}

TEST(HcclFailures, ACallTimesOutAsHcclExecTimeoutSaysUnlessShoalsOwnIsSet) {
  const Variable timeout("HCCL_EXEC_TIMEOUT", "0.05");
  for (const std::string own : {"", "0.02"}) {
    const Variable stronger("SHOAL_TIMEOUT", own);
    const Npus npus(2);
    ok(HcclBarrier(npus[0].comm, npus[0].stream));
    refused(aclrtSynchronizeStream(npus[0].stream), ACL_ERROR_RT_STREAM_SYNC_TIMEOUT,
            {"rank 1", own.empty() ? "0.05 s" : "0.02 s"});
    EXPECT_EQ(async_error(npus[0].comm), HCCL_E_TIMEOUT);
  }
}

TEST(HcclFailures, AStreamThatTimedOutGoesOnOrCanBeDestroyed) {
  const Npus npus(2);
  ok(HcclBarrier(npus[0].comm, npus[0].stream));
  refused(aclrtSynchronizeStreamWithTimeout(npus[0].stream, 5), ACL_ERROR_RT_STREAM_SYNC_TIMEOUT,
          {"5 ms"});
  ok(HcclBarrier(npus[1].comm, npus[1].stream));
  for (const Npu& npu : npus) npu.synchronize();

  Ints data(300'000);
  {
    Ints gone(data.size());
    ok(HcclAllReduce(gone.data(), gone.data(), gone.size(), int32, sum, npus[0].comm,
                     npus[0].stream));
    ok(aclrtMemsetAsync(gone.data(), 4 * gone.size(), 1, 4 * gone.size(), npus[0].stream));
    EXPECT_NE(aclrtSynchronizeStreamWithTimeout(npus[0].stream, 5), ACL_SUCCESS);
    ok(aclrtDestroyStream(npus[0].stream));
  }
  ok(HcclAllReduce(data.data(), data.data(), data.size(), int32, sum, npus[1].comm,
                   npus[1].stream));
  refused(aclrtSynchronizeStream(npus[1].stream), ACL_ERROR_INTERNAL_ERROR, {"rank 0", "aborted"});
  EXPECT_EQ(async_error(npus[1].comm), HCCL_E_REMOTE);
  ok(aclrtSynchronizeDevice());
}

TEST(HcclFailures, ATimeoutDoesNotCondemnWorkThatIsAddedOnceTheStreamHasCaughtUp) {
  const Npus npus(2);
  aclrtEvent caught_up = nullptr;
  ok(aclrtCreateEvent(&caught_up));
  ok(HcclBarrier(npus[0].comm, npus[0].stream));
  ok(aclrtRecordEvent(caught_up, npus[0].stream));
  EXPECT_NE(aclrtSynchronizeStreamWithTimeout(npus[0].stream, 0), ACL_SUCCESS);
  ok(HcclBarrier(npus[1].comm, npus[1].stream));
  ok(aclrtSynchronizeEvent(caught_up));
  npus.on_threads([](const Npu& npu) {
    if (npu.rank == 1) sleep_for(20ms);
    ok(HcclBarrier(npu.comm, npu.stream));
    ok(npu.rank == 0 ? aclrtDestroyStream(npu.stream) : aclrtSynchronizeStream(npu.stream));
    EXPECT_EQ(async_error(npu.comm), HCCL_SUCCESS);
  });
  ok(aclrtDestroyEvent(caught_up));
}

TEST(HcclFailures, ABlockingCallBehindAnEventThatNeverComesTimesOut) {
  const Npus npus(1);
  unsetenv("SHOAL_TIMEOUT");
  const Variable timeout("HCCL_EXEC_TIMEOUT", "0.05");
  aclrtEvent never = nullptr;
  ok(aclrtCreateEventWithFlag(&never, ACL_EVENT_SYNC));
  ok(aclrtStreamWaitEvent(npus[0].stream, never));
  ok(HcclBarrier(npus[0].comm, npus[0].stream));
  std::thread([&] {
    refused(HcclBarrier(npus[0].comm, nullptr), HCCL_E_TIMEOUT, {"event"});
  }).join();
  ok(aclrtDestroyEvent(never));
}

TEST(HcclFailures, AConfigIsFilledInNoFurtherThanItsCallerDeclaresIt) {
  HcclCommConfig config;
  config.hcclSymWinMaxMemSizePerRank = 7;
  std::size_t size = 0;
  (HcclCommConfigInit)(&config);
  std::memcpy(&size, config.reserved, sizeof size);
  EXPECT_TRUE(size == 312 && config.hcclSymWinMaxMemSizePerRank == 7);
  HcclCommConfigInit(&config);
  std::memcpy(&size, config.reserved, sizeof size);
  EXPECT_TRUE(size == sizeof config && config.hcclSymWinMaxMemSizePerRank == 0);
}

TEST(HcclFailures, WorkInFlightOutlivesItsBuffersStreamAndCommunicator) {
  Npus(3).on_threads([](const Npu& npu) {
    Ints result(200'000);
    if (npu.rank == 2) sleep_for(20ms);
    {
      const DeviceInts data(values_of(npu.rank, result.size()));
      ok(HcclAllReduce(data, result.data(), result.size(), int32, sum, npu.comm, npu.stream));
    }
    const DeviceInts next_allocation{Ints(result.size())};
    ok(npu.rank == 0 ? aclrtDestroyStream(npu.stream) : HcclCommDestroy(npu.comm));
    ok(aclrtSynchronizeDevice());
    EXPECT_TRUE(result == sum_of({0, 1, 2}, result.size()));
  });
}

TEST(Chips, GoByTheirRealNames) {
  EXPECT_STREQ(aclrtGetSocName(), "Ascend910B3");
  for (const auto& [family, typical] :
       {std::pair("Ascend910B", "Ascend910B3"), std::pair("Ascend910_93", "Ascend910_9391")}) {
    const Variable chip("SHOAL_SOC", family);
    EXPECT_STREQ(aclrtGetSocName(), typical);
  }
  for (const std::string name :
       {"Ascend910B1", "Ascend910B4", "Ascend910_9382", "Ascend950PR_9599"}) {
    const Variable chip("SHOAL_SOC", name);
    EXPECT_EQ(aclrtGetSocName(), name);
    const Npus npus(1);
    const DeviceInts data(Ints(2));
    const int code = HcclAllReduce(data, data, 1, HCCL_DATA_TYPE_FP64, sum, npus[0].comm, nullptr);
    name.starts_with("Ascend950") ? ok(code) : refused(code, HCCL_E_NOT_SUPPORT, {name});
  }
  for (const char* name :
       {"Ascend910", "Ascend910B5", "Ascend910_939", "Ascend9500", "Ascend310P3"}) {
    const Variable chip("SHOAL_SOC", name);
    refused(aclInit(nullptr), ACL_ERROR_INVALID_PARAM, {name, "such as Ascend910B3"});
  }
}

TEST(Chips, ReduceWideTypesOnlyFromAscend950On) {
  for (const std::string name : {"Ascend910B", "Ascend910_93", "Ascend950"}) {
    const Variable chip("SHOAL_SOC", name);
    const Npus npus(1);
    const DeviceInts data(Ints(2));
    const auto [rank, size, comm, stream, context] = npus[0];
    for (const auto type : {HCCL_DATA_TYPE_UINT64, HCCL_DATA_TYPE_FP64}) {
      ok(HcclBroadcast(data, 1, type, 0, comm, stream));
      for (const int code : {HcclAllReduce(data, data, 1, type, sum, comm, stream),
                             HcclReduce(data, data, 1, type, sum, 0, comm, stream),
                             HcclReduceScatter(data, data, 1, type, sum, comm, stream)}) {
        name == "Ascend950" ? ok(code)
                            : refused(code, HCCL_E_NOT_SUPPORT,
                                      {name, type == HCCL_DATA_TYPE_FP64 ? "fp64" : "uint64"});
      }
    }
    refused(HcclAllReduce(data, data, 1, HCCL_DATA_TYPE_UINT8, sum, comm, stream),
            HCCL_E_NOT_SUPPORT, {"uint8"});
    npus[0].synchronize();
  }
}

TEST(Chips, TellHostMemoryAndDevicesApart) {
  const Variable chip("SHOAL_SOC", "Ascend910B");
  const Npus npus(2);
  const DeviceInts data(Ints(2));
  void* pinned = nullptr;
  ok(aclrtMallocHost(&pinned, 8));
  Ints plain(2);
  for (void* host : {pinned, static_cast<void*>(plain.data())}) {
    refused(HcclAllReduce(data, host, 2, int32, sum, npus[0].comm, nullptr), HCCL_E_PARA,
            {"receive buffer", "host pointer", "Ascend910B"});
    refused(aclrtMemcpy(host, 8, plain.data(), 8, ACL_MEMCPY_HOST_TO_DEVICE),
            ACL_ERROR_RT_PARAM_INVALID, {"destination", "host pointer"});
    refused(aclrtMemcpy(host, 8, data, 8, ACL_MEMCPY_HOST_TO_HOST), ACL_ERROR_RT_PARAM_INVALID,
            {"source is device memory"});
    ok(aclrtMemcpy(host, 8, data, 8, ACL_MEMCPY_DEFAULT));
  }
  ok(aclrtFreeHost(pinned));
  refused(HcclBroadcast(data, 2, int32, 0, npus[1].comm, npus[1].stream), HCCL_E_PARA,
          {"device 0"});
  refused(HcclBarrier(npus[1].comm, npus[0].stream), HCCL_E_PARA, {"stream is on device 0"});
  npus.on_threads([](const Npu& npu) { check_all_reduce(npu.comm, npu.stream, {0, 1}); });
}

}  // namespace
}  // namespace shoal::test
