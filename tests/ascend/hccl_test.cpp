// HCCL's operators and communicators, with threads as ranks.
#include <array>
#include <cstring>
#include <deque>

#include "ascend/rig.hpp"
#include "support/reference.hpp"

namespace shoal::test {
namespace {

using Counts = std::vector<std::uint64_t>;
using Bytes = std::vector<std::uint8_t>;

// Elements `first` to `first + count` of a rank's data, of `width` bytes each.
Bytes bytes_of(int rank, std::size_t width, std::size_t first, std::size_t count) {
  Bytes bytes(count * width);
  for (std::size_t index = 0; index < bytes.size(); ++index) {
    bytes[index] = (first * width + index) % 251 + 67 * rank;
  }
  return bytes;
}

void place(Bytes& whole, std::size_t at, const Bytes& part) {
  std::copy(part.begin(), part.end(), whole.begin() + static_cast<std::ptrdiff_t>(at));
}

void check_moves(const Npu& npu, HcclDataType type, std::size_t width, std::size_t count) {
  const auto [rank, size, comm, stream, context] = npu;
  const std::size_t room = 4 * count * size + 8;
  const OnDevice in(bytes_of(rank, width, 0, room));
  const OnDevice out{Bytes(room * width)};
  Bytes expected(room * width);
  const auto expect = [&](std::size_t at, int from, std::size_t first, std::size_t length) {
    place(expected, at * width, bytes_of(from, width, first, length));
  };
  const auto check = [&](const char* name, HcclResult result) {
    ok(result);
    npu.synchronize();
    EXPECT_TRUE(out.read() == expected) << name << " of " << count << " of type " << type;
    ok(aclrtMemset(out, out.bytes(), 0, out.bytes()));
    expected.assign(expected.size(), 0);
  };

  for (int from = 0; from < size; ++from) expect(from * count, from, 0, count);
  check("AllGather", HcclAllGather(in, out, count, type, comm, stream));
  for (int from = 0; from < size; ++from) expect(from * count, from, rank * count, count);
  check("AlltoAll", HcclAlltoAll(in, count, type, out, count, type, comm, stream));
  const int root = size - 1;
  expect(0, root, rank * count, count);
  check("Scatter",
        HcclScatter(rank == root ? in.at(0) : nullptr, out, count, type, root, comm, stream));
  if (rank != root) expect(0, root, 0, count);
  check("Broadcast", HcclBroadcast(rank == root ? in : out, count, type, root, comm, stream));

  // Parts in the reverse order, with gaps, some of them empty.
  const auto sent = [&](int from, int to) { return (from + 2 * to) % 3 * count; };
  Counts matrix;
  Counts to_each;
  Counts from_each;
  Counts gathered;
  Counts places;
  for (int peer = 0; peer < size; ++peer) {
    for (int to = 0; to < size; ++to) matrix.push_back(sent(peer, to));
    to_each.push_back(sent(rank, peer));
    from_each.push_back(sent(peer, rank));
    gathered.push_back(sent(peer, 0));
    places.push_back(1 + 3 * count * (size - 1 - peer));
  }
  for (int from = 0; from < size; ++from) expect(places[from], from, 0, gathered[from]);
  check("AllGatherV", HcclAllGatherV(in, gathered[rank], out, gathered.data(), places.data(), type,
                                     comm, stream));
  for (int from = 0; from < size; ++from) expect(places[from], from, places[rank], from_each[from]);
  check("AlltoAllV", HcclAlltoAllV(in, to_each.data(), places.data(), type, out, from_each.data(),
                                   places.data(), type, comm, stream));
  for (std::size_t from = 0, at = 0; from < from_each.size(); at += from_each[from++]) {
    const auto row = matrix.begin() + static_cast<std::ptrdiff_t>(from * size);
    expect(at, from, std::accumulate(row, row + rank, std::size_t{0}), from_each[from]);
  }
  check("AlltoAllVC", HcclAlltoAllVC(in, matrix.data(), type, out, type, comm, stream));

  const std::uint32_t next = (rank + 1) % size;
  const std::uint32_t previous = (rank + size - 1) % size;
  HcclSendRecvItem items[] = {{HCCL_SEND, in, count, type, next},
                              {HCCL_RECV, out, count, type, previous}};
  expect(0, previous, 0, count);
  check("BatchSendRecv", HcclBatchSendRecv(items, 2, comm, stream));
  if (size == 1 || rank > 1) return;
  if (rank == 1) expect(0, 0, 0, count);
  check("Send and Recv", rank == 0 ? HcclSend(in, count, type, 1, comm, stream)
                                   : HcclRecv(out, count, type, 0, comm, stream));
}

TEST(Hccl, MovesEveryTypeWithEveryOperator) {
  constexpr std::array widths = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2, 16, 0, 1, 1, 1, 1};
  static_assert(widths.size() == HCCL_DATA_TYPE_RESERVED);
  static_assert(HCCL_DATA_TYPE_HIF8 == 14 && HCCL_DATA_TYPE_FP8E8M0 == 17);
  for (const int size : {1, 3}) {
    Npus(size).on_threads([&](const Npu& npu) {
      for (std::size_t type = 0; type < widths.size(); ++type) {
        if (widths[type] == 0) continue;
        check_moves(npu, static_cast<HcclDataType>(type), widths[type], 37);
      }
      for (const std::size_t count : {0, 5001}) check_moves(npu, HCCL_DATA_TYPE_INT128, 16, count);
    });
  }
}

TEST(Hccl, ReducesEveryTypeWithEveryOperator) {
  using D = DataType;
  constexpr std::array types = {D::int8,    D::int16,  D::int32,   D::float16,
                                D::float32, D::int64,  D::uint64,  D::uint8,
                                D::uint16,  D::uint32, D::float64, D::bfloat16};
  constexpr std::array ops = {Reduce::sum, Reduce::prod, Reduce::max, Reduce::min};
  Npus(3).on_threads([&](const Npu& npu) {
    const auto [rank, size, comm, stream, context] = npu;
    for (std::size_t pair = 0; pair < types.size() * ops.size(); ++pair) {
      const auto type = static_cast<HcclDataType>(pair / ops.size());
      const auto op = static_cast<HcclReduceOp>(pair % ops.size());
      const Sequences& all = Sequences::of(types[type], ops[op], size, Floats::exact);
      const auto elements = [&](int source, std::size_t first, std::size_t count) {
        std::vector<std::byte> bytes(300 * size_of(types[type]));
        all.write(source, first, count, bytes.data());
        return bytes;
      };
      const OnDevice in(elements(rank, 0, 300));
      const OnDevice out(elements(rank, 0, 0));
      const auto check = [&](HcclResult result, std::size_t first, std::size_t count) {
        ok(result);
        npu.synchronize();
        EXPECT_TRUE(out.read() == elements(Sequences::reduced, first, count)) << type << " " << op;
        ok(aclrtMemset(out, out.bytes(), 0, out.bytes()));
      };
      const Counts counts = {7, 0, 120};
      const Counts places = {200, 0, 50};
      check(HcclAllReduce(in, out, 299, type, op, comm, stream), 0, 299);
      check(HcclReduce(in, rank == 2 ? nullptr : out.at(0), 299, type, op, 1, comm, stream), 0,
            rank == 1 ? 299 : 0);
      check(HcclReduceScatter(in, out, 100, type, op, comm, stream), rank * 100, 100);
      check(HcclReduceScatterV(in, counts.data(), places.data(), out, counts[rank], type, op, comm,
                               stream),
            places[rank], counts[rank]);
    }
  });
}

TEST(Hccl, OneThreadMayEnqueueForAllRanksOnTheirDefaultStreams) {
  const Npus npus(3);
  std::deque<DeviceInts> buffers;
  for (const Npu& npu : npus) {
    npu.use();
    for (const std::size_t count : {1, 200'000}) {
      const DeviceInts& data = buffers.emplace_back(values_of(npu.rank, count));
      ok(HcclAllReduce(data, data, count, int32, HCCL_REDUCE_SUM, npu.comm, nullptr));
      ok(HcclBarrier(npu.comm, nullptr));
    }
  }
  for (const Npu& npu : npus) {
    npu.use();
    ok(aclrtSynchronizeStream(nullptr));
  }
  for (const DeviceInts& data : buffers)
    EXPECT_TRUE(data.read() == sum_of({0, 1, 2}, data.bytes() / 4));
}

TEST(Hccl, OneBufferMayHoldBothSidesAndItsArraysMayBeReusedAtOnce) {
  const Npus npus(2);
  std::array<Ints, 2> data = {Ints{1, 2, 0, 0}, Ints{3, 4, 0, 0}};
  for (const Npu& npu : npus) {
    Counts numbers = {1, 1, 0, 1, 2, 3};
    void* both = data[npu.rank].data();
    ok(HcclBarrier(npu.comm, npu.stream));
    ok(HcclAlltoAllV(both, &numbers[0], &numbers[2], int32, both, &numbers[0], &numbers[4], int32,
                     npu.comm, npu.stream));
    numbers.assign(6, 99);
  }
  for (const Npu& npu : npus) npu.synchronize();
  EXPECT_TRUE(data[0] == Ints({1, 2, 1, 3}) && data[1] == Ints({3, 4, 2, 4}));
}

TEST(Hccl, CallsOnSeveralStreamsAreMatchedInTheOrderInWhichTheyWereMade) {
  const Npus npus(2);
  aclrtEvent sync_event = nullptr;
  ok(aclrtCreateEventWithFlag(&sync_event, ACL_EVENT_SYNC));
  aclrtStream held = new_stream();
  ok(aclrtStreamWaitEvent(held, sync_event));
  Ints ours = {1, 2, 3, 4};
  Ints theirs = {10, 20, 0, 0};
  for (const int at : {0, 1}) {
    ok(HcclAllReduce(&ours[at], &ours[at], 1, int32, HCCL_REDUCE_SUM, npus[0].comm,
                     at == 0 ? held : npus[0].stream));
    ok(HcclAllReduce(&theirs[at], &theirs[at], 1, int32, HCCL_REDUCE_SUM, npus[1].comm,
                     npus[1].stream));
  }
  for (const int at : {2, 3}) {
    ok(HcclSend(&ours[at], 1, int32, 1, npus[0].comm, at == 2 ? held : nullptr));
    ok(HcclRecv(&theirs[at], 1, int32, 0, npus[1].comm, npus[1].stream));
  }
  ok(aclrtRecordEvent(sync_event, new_stream()));
  ok(aclrtSynchronizeDevice());
  npus[1].synchronize();
  EXPECT_TRUE(ours == Ints({11, 22, 3, 4}) && theirs == ours);
}

TEST(Hccl, RandomWorkOnTwoStreamsIsExactWhileAnotherThreadWatches) {
  Npus(2).on_threads([](const Npu& npu) {
    constexpr std::size_t most = 140'000;
    const std::array streams = {npu.stream, new_stream()};
    aclrtEvent event = nullptr;
    ok(aclrtCreateEvent(&event));
    const DeviceInts source(values_of(npu.rank, most));
    const Ints expected = sum_of({0, 1}, most);
    std::atomic<bool> ended = false;
    in_parallel(2, [&](int thread) {
      npu.use();
      while (thread == 1 && !ended) {
        ok(aclrtSynchronizeEvent(event));
        ok(aclrtSynchronizeDevice());
        sleep_for(100us);
      }
      const std::shared_ptr<void> ending(nullptr, [&](void* /*none*/) { ended = true; });
      std::deque<Ints> results;
      for (int step = 0; thread == 0 && step < 300; ++step) {
        const std::size_t count = mix(step) % 16 == 0 ? most : 1 + mix(step, 1) % 2000;
        const std::size_t bytes = count * sizeof(int);
        const std::uint64_t own = mix(step, npu.rank, 2);
        aclrtStream first = streams[own % 2];
        aclrtStream second = streams[own / 2 % 2];
        void* const result = results.emplace_back(count).data();
        void* data = nullptr;
        ok(aclrtMalloc(&data, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
        ok(aclrtMemcpyAsync(data, bytes, source, bytes, ACL_MEMCPY_DEVICE_TO_DEVICE, first));
        ok(HcclAllReduce(data, data, count, int32, HCCL_REDUCE_SUM, npu.comm, first));
        ok(aclrtRecordEvent(event, first));
        ok(aclrtStreamWaitEvent(second, event));
        ok(aclrtMemcpyAsync(result, bytes, data, bytes, ACL_MEMCPY_DEVICE_TO_HOST, second));
        ok(aclrtFree(data));
        if (own / 4 % 4 == 0) ok(aclrtSynchronizeStream(second));
      }
      ok(aclrtSynchronizeDevice());
      for (const Ints& each : results) {
        ASSERT_TRUE(std::equal(each.begin(), each.end(), expected.begin())) << each.size();
      }
    });
  });
}

TEST(Hccl, WithNoDeviceANullStreamBlocks) {
  HcclRootInfo root;
  ok(HcclGetRootInfo(&root));
  std::array<std::string, 2> names;
  in_parallel(2, [&](int rank) {
    HcclComm comm = nullptr;
    ok(HcclCommInitRootInfo(2, &root, rank, &comm));
    names[rank] = name_of(comm);
    Ints data = values_of(rank, 50'000);
    ok(HcclAllReduce(data.data(), data.data(), data.size(), int32, HCCL_REDUCE_SUM, comm, nullptr));
    EXPECT_TRUE(data == sum_of({0, 1}, data.size()));
    ok(HcclCommDestroy(comm));
  });
  EXPECT_EQ(names[0], names[1]);
}

TEST(Hccl, SubCommunicatorsHaveTheirOwnRanksAndOutliveTheirParent) {
  Npus(3).on_threads([](const Npu& npu) {
    check_sub_communicator(npu.comm, npu.rank, npu.stream);
    std::uint32_t members[] = {0, 1, 2};
    // A client's own declaration, which ends with the name.
    const HcclCommConfig whole = config_named("tp");
    constexpr std::size_t size = offsetof(HcclCommConfig, hcclUdi);
    std::vector<std::size_t> shorter(size / sizeof size);
    std::memcpy(shorter.data(), &whole, size);
    shorter[0] = size;
    HcclComm parent = npu.comm;
    HcclComm sub = nullptr;
    ok(HcclCreateSubCommConfig(&parent, 3, members, 1, npu.rank,
                               reinterpret_cast<HcclCommConfig*>(shorter.data()), &sub));
    ok(HcclCommDestroy(parent));
    EXPECT_EQ(name_of(sub), "tp");
    check_all_reduce(sub, npu.stream, {0, 1, 2});
    ok(HcclCommDestroy(sub));
  });
  static_assert(offsetof(HcclCommConfig, hcclSymWinMaxMemSizePerRank) == 312);
  EXPECT_GE(HcclGetCommConfigCapability(), 7);
}

TEST(Hccl, ADeviceMaySaturate) {
  Npus(2).on_threads([](const Npu& npu) {
    using Halves = std::vector<std::uint16_t>;
    ok(aclrtSetDeviceSatMode(npu.rank == 0 ? ACL_RT_OVERFLOW_MODE_SATURATION
                                           : ACL_RT_OVERFLOW_MODE_INFNAN));
    // 65504, its negative, and 1.
    const OnDevice data(Halves{0x7BFF, 0xFBFF, 0x3C00});
    ok(HcclAllReduce(data, data, 3, HCCL_DATA_TYPE_FP16, HCCL_REDUCE_SUM, npu.comm, npu.stream));
    npu.synchronize();
    EXPECT_EQ(data.read(),
              npu.rank == 0 ? Halves({0x7BFF, 0xFBFF, 0x4000}) : Halves({0x7C00, 0xFC00, 0x4000}));
  });
}

// Reduces floats whose sum is 0 in every element only if they are added in rank order.
bool sums_in_rank_order() {
  std::atomic<bool> in_order = true;
  Npus(4).on_threads([&](const Npu& npu) {
    const OnDevice data(std::vector(4000, std::array{1e8F, 1.0F, 1.0F, -1e8F}[npu.rank]));
    ok(HcclAllReduce(data, data, 4000, HCCL_DATA_TYPE_FP32, HCCL_REDUCE_SUM, npu.comm, npu.stream));
    npu.synchronize();
    if (data.read() != std::vector(4000, 0.0F)) in_order = false;
  });
  return in_order;
}

TEST(HcclVariables, ChooseTheAlgorithmUnlessOverruled) {
  for (const char* mesh : {"level0:NA;level1:ring", "level0:fullmesh", "broadcast=level0:ring",
                           "allreduce=level0:NA/level0:ring"}) {
    const Variable setting("HCCL_ALGO", mesh);
    EXPECT_TRUE(sums_in_rank_order()) << mesh;
  }
  for (const char* other : {"level0:ring;level1:H-D_R", "reduce=level0:NA/allreduce=level0:NHR"}) {
    const Variable setting("HCCL_ALGO", other);
    EXPECT_FALSE(sums_in_rank_order()) << other;
  }
  const Variable ring("HCCL_ALGO", "level0:ring");
  for (const auto& [name, value] :
       {std::pair{"SHOAL_ALGORITHM", "mesh"}, std::pair{"HCCL_DETERMINISTIC", "true"}}) {
    const Variable stronger(name, value);
    EXPECT_TRUE(sums_in_rank_order()) << name;
  }
  ok(HcclSetConfig(HCCL_DETERMINISTIC, {1}));
  EXPECT_TRUE(sums_in_rank_order());
  const Variable strongest("SHOAL_REPRODUCIBLE", "0");
  EXPECT_FALSE(sums_in_rank_order());
  ok(HcclSetConfig(HCCL_DETERMINISTIC, {0}));
}

TEST(HcclVariables, AnAlgorithmThatWeLackGetsOneWarning) {
  const Variable setting("HCCL_ALGO", "level0:pipeline;level1:NB");
  testing::internal::CaptureStderr();
  EXPECT_TRUE(sums_in_rank_order() && sums_in_rank_order());
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_TRUE(contains(log, {"HCCL_ALGO", "pipeline", "NB"}));
  EXPECT_EQ(log.find('\n'), log.size() - 1) << log;
}

TEST(HcclVariables, ABadValueIsRefusedByName) {
  unsetenv("SHOAL_TIMEOUT");
  for (const char* name : {"HCCL_ALGO", "HCCL_EXEC_TIMEOUT", "HCCL_CONNECT_TIMEOUT", "HCCL_IF_IP",
                           "HCCL_SOCKET_IFNAME", "HCCL_DETERMINISTIC", "HCCL_BUFFSIZE"}) {
    const Variable setting(name, "nonsense");
    int device = 0;
    HcclComm comm = nullptr;
    refused(HcclCommInitAll(1, &device, &comm), HCCL_E_PARA, {name, "nonsense"});
  }
}

}  // namespace
}  // namespace shoal::test
