// Destroying communicators, streams and contexts while they have work in flight.
#include "ascend/rig.hpp"

namespace shoal::test {
namespace {

HcclComm pair_of(const Npu& npu, std::uint32_t first, std::uint32_t second, std::uint64_t id = 0) {
  std::uint32_t members[] = {first, second};
  HcclCommConfig config = config_named();
  HcclComm parent = npu.comm;
  HcclComm pair = nullptr;
  const std::uint32_t own = static_cast<std::uint32_t>(npu.rank) == first ? 0 : 1;
  ok(HcclCreateSubCommConfig(&parent, 2, members, id, own, &config, &pair));
  return pair;
}

// The last rank is late for a pair with each of the others, which tear down in their own ways.
TEST(HcclTeardown, EveryDestructionWaitsForALatePeer) {
  enum Way { communicator, receive, send, stream, device, context, finalize, late };
  constexpr std::size_t count = 300'000;
  Npus(late + 1).on_threads([](const Npu& npu) {
    const auto start = [&](int way, void* data, aclrtStream on) {
      HcclComm pair = pair_of(npu, way, late);
      const std::uint32_t peer = npu.rank == late ? 0 : 1;
      if (way != receive && way != send) {
        ok(HcclAllReduce(data, data, count, int32, HCCL_REDUCE_SUM, pair, on));
      } else if ((way == send) == (npu.rank != late)) {
        ok(HcclSend(data, count, int32, peer, pair, on));
      } else {
        ok(HcclRecv(data, count, int32, peer, pair, on));
      }
      return pair;
    };
    const auto result_of = [](int way) {
      return way == send      ? values_of(send, count)
             : way == receive ? values_of(late, count)
                              : sum_of({way, late}, count);
    };
    if (npu.rank == late) {
      sleep_for(2500ms);
      for (int way = 0; way < late; ++way) {
        const DeviceInts data(values_of(late, count));
        HcclComm pair = start(way, data, npu.stream);
        npu.synchronize();
        EXPECT_TRUE(data.read() == result_of(way)) << way;
        ok(HcclCommDestroy(pair));
      }
      return;
    }
    aclrtContext own = nullptr;
    if (npu.rank == context) ok(aclrtCreateContext(&own, npu.rank));
    const DeviceInts data(values_of(npu.rank, count));
    HcclComm pair = start(npu.rank, data, own != nullptr ? new_stream() : npu.stream);
    switch (npu.rank) {
      case stream: ok(aclrtDestroyStream(npu.stream)); break;
      case device: ok(aclrtResetDevice(npu.rank)); break;
      case context: ok(aclrtDestroyContext(own)); break;
      case finalize: ok(aclFinalize()); break;
      default: ok(HcclCommDestroy(std::exchange(pair, nullptr)));
    }
    EXPECT_TRUE(data.read() == result_of(npu.rank)) << npu.rank;
    if (pair != nullptr) ok(HcclCommDestroy(pair));
  });
}

TEST(HcclTeardown, NoDestructionWaitsBeyondTheTimeout) {
  const Variable timeout("SHOAL_TIMEOUT", "0.3");
  const Npus npus(5);
  // Each waits on a communicator of its own for rank 4.
  in_parallel(4, [&](int rank) {
    const Npu& npu = npus[rank];
    npu.use();
    const DeviceInts data(Ints(1));
    HcclComm pair = pair_of(npu, rank, 4);
    ok(rank == 1 ? HcclRecv(data, 1, int32, 1, pair, npu.stream) : HcclBarrier(pair, npu.stream));
    if (rank < 2) {
      ok(HcclCommDestroy(pair));
      return refused(aclrtSynchronizeStream(npu.stream), ACL_ERROR_RT_STREAM_SYNC_TIMEOUT,
                     {"0.3 s"});
    }
    ok(rank == 2 ? aclrtDestroyStream(npu.stream) : aclrtResetDevice(rank));
    HcclResult error = HCCL_SUCCESS;
    ok(HcclGetCommAsyncError(pair, &error));
    EXPECT_EQ(error, HCCL_E_TIMEOUT);
    ok(HcclCommDestroy(pair));
  });
}

TEST(HcclTeardown, ADestructionEndsWhenThePeerLeavesOrTheProgramHasGivenUp) {
  for (const bool gives_up : {false, true}) {
    Npus(2).on_threads([&](const Npu& npu) {
      if (npu.rank == 1) {
        if (!gives_up) sleep_for(50ms), ok(HcclCommDestroy(npu.comm));
        return;
      }
      ok(HcclBarrier(npu.comm, npu.stream));
      if (gives_up) {
        EXPECT_NE(aclrtSynchronizeStreamWithTimeout(npu.stream, 1), ACL_SUCCESS);
      }
      ok(HcclCommDestroy(npu.comm));
      refused(aclrtSynchronizeStream(npu.stream), ACL_ERROR_INTERNAL_ERROR,
              {gives_up ? "aborted" : "left"});
    });
  }
}

TEST(HcclTeardown, APeerThatWaitsOnAnotherCommunicatorIsNotWaitedFor) {
  Npus(2).on_threads([](const Npu& npu) {
    HcclComm pair = pair_of(npu, 0, 1);
    ok(HcclBarrier(npu.rank == 0 ? pair : npu.comm, npu.stream));
    if (npu.rank == 0) ok(HcclCommDestroy(pair));
    refused(aclrtSynchronizeStream(npu.stream), ACL_ERROR_INTERNAL_ERROR, {"destroy"});
    if (npu.rank == 1) ok(HcclCommDestroy(pair));
  });
}

}  // namespace
}  // namespace shoal::test
