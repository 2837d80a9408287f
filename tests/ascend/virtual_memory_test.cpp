// Reserved addresses and physical memory, and the communicator's ranges and windows over them.
#include <aclnnop/aclnn_all_gather_add.h>

#include <thread>

#include "ascend/rig.hpp"

namespace shoal::test {
namespace {

constexpr std::size_t granule = 2 << 20;
constexpr int misused = ACL_ERROR_RT_PARAM_INVALID;

aclrtPhysicalMemProp on_device(std::uint32_t id) {
  return {ACL_MEM_HANDLE_TYPE_NONE,
          ACL_MEM_ALLOCATION_TYPE_PINNED,
          ACL_HBM_MEM_HUGE,
          {id, ACL_MEM_LOCATION_TYPE_DEVICE},
          0};
}

aclrtDrvMemHandle new_physical(std::size_t bytes, int device = 0) {
  const aclrtPhysicalMemProp prop = on_device(device);
  aclrtDrvMemHandle handle = nullptr;
  ok(aclrtMallocPhysical(&handle, bytes, &prop, 0));
  return handle;
}

char* new_reservation(std::size_t bytes, std::size_t alignment = 0) {
  void* base = nullptr;
  ok(aclrtReserveMemAddress(&base, bytes, alignment, nullptr, 1));
  return static_cast<char*>(base);
}

template <class T>
int upload(void* to, const std::vector<T>& values) {
  const std::size_t bytes = values.size() * sizeof(T);
  return aclrtMemcpy(to, bytes, values.data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE);
}

template <class T = std::int32_t>
std::vector<T> download(const void* from, std::size_t count) {
  std::vector<T> values(count);
  const std::size_t bytes = count * sizeof(T);
  ok(aclrtMemcpy(values.data(), bytes, from, bytes, ACL_MEMCPY_DEVICE_TO_HOST));
  return values;
}

TEST(VirtualMemory, ContentsBelongToThePhysicalMemory) {
  const Variable chip("SHOAL_SOC", "Ascend910_93");
  aclrtPhysicalMemProp prop = on_device(0);
  std::size_t granularity = 0;
  ok(aclrtMemGetAllocationGranularity(&prop, ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM, &granularity));
  ASSERT_EQ(granularity, granule);
  char* const base = new_reservation(4 * granule, 16 * granule);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(base) % (16 * granule), 0);
  aclrtDrvMemHandle first = new_physical(2 * granule);
  aclrtDrvMemHandle second = new_physical(granule);
  ok(aclrtMapMem(base, 2 * granule, 0, first, 0));
  ok(upload(base + granule, values_of(1, 100)));
  ok(aclrtUnmapMem(base));
  refused(upload(base + granule, Ints(1)), misused, {"no memory is mapped"});

  ok(aclrtMapMem(base + granule, granule, 0, second, 0));
  ok(aclrtMapMem(base + 3 * granule, granule, granule, first, 0));
  ok(upload(base + granule, values_of(2, 100)));
  EXPECT_EQ(download(base + 3 * granule, 100), values_of(1, 100));

  // A second address for the same memory, which also outlives its handle.
  ok(aclrtMapMem(base, granule, 0, second, 0));
  ok(aclrtFreePhysical(second));
  ok(upload(base, values_of(3, 100)));
  EXPECT_EQ(download(base + granule, 100), values_of(3, 100));
  refused(upload(base + 2 * granule - 4, Ints(2)), misused, {"mapping has only 4"});
  for (const int index : {0, 1, 3}) ok(aclrtUnmapMem(base + index * granule));
  ok(aclrtFreePhysical(first));
  ok(aclrtReleaseMemAddress(base));
}

TEST(VirtualMemory, MisuseIsRefusedAndChangesNothing) {
  constexpr int bad = ACL_ERROR_INVALID_PARAM;
  void* made = nullptr;
  refused(aclrtReserveMemAddress(nullptr, granule, 0, nullptr, 0), bad, {"null"});
  refused(aclrtReserveMemAddress(&made, 0, 0, nullptr, 0), bad, {"size is 0"});
  refused(aclrtReserveMemAddress(&made, granule, 3, nullptr, 0), bad, {"power of two"});
  refused(aclrtReserveMemAddress(&made, -1, 0, nullptr, 0), ACL_ERROR_RT_MEMORY_ALLOCATION);
  const aclrtPhysicalMemProp absent = on_device(8);
  refused(aclrtMallocPhysical(&made, granule, &absent, 0), ACL_ERROR_RT_INVALID_DEVICEID);
  refused(aclrtMallocPhysical(&made, granule, nullptr, 0), bad, {"prop"});

  char* const base = new_reservation(3 * granule);
  aclrtDrvMemHandle memory = new_physical(2 * granule);
  ok(aclrtMapMem(base + granule, granule, 0, memory, 0));
  ok(upload(base + granule, values_of(0, 9)));
  refused(aclrtMapMem(base, 2 * granule, 0, memory, 0), misused, {"already mapped"});
  refused(aclrtMapMem(base + 4096, granule, 0, memory, 0), bad, {"granularity"});
  refused(aclrtMapMem(base, granule, 2 * granule, memory, 0), misused, {"do not fit"});
  refused(aclrtMapMem(base + 2 * granule, 2 * granule, 0, memory, 0), misused, {"has only"});
  refused(aclrtMapMem(&made, granule, 0, memory, 0), misused, {"aclrtReserveMemAddress"});
  refused(aclrtUnmapMem(base), misused, {"no mapping starts"});
  refused(aclrtFree(base + granule), misused, {"aclrtMalloc"});
  refused(aclrtReleaseMemAddress(base), misused, {"still mapped"});
  ok(aclrtFreePhysical(memory));
  refused(aclrtFreePhysical(memory), misused, {"physical memory"});
  refused(aclrtMapMem(base, granule, 0, memory, 0), misused, {"physical memory"});
  EXPECT_EQ(download(base + granule, 9), values_of(0, 9));
  ok(aclrtUnmapMem(base + granule));
  ok(aclrtReleaseMemAddress(base));
  refused(aclrtReleaseMemAddress(base), misused, {"was released"});
}

TEST(VirtualMemory, UnmappingWaitsForTheCallsThatUseIt) {
  Npus(2).on_threads([](const Npu& npu) {
    char* const base = new_reservation(granule);
    aclrtDrvMemHandle memory = new_physical(granule, npu.rank);
    ok(aclrtMapMem(base, granule, 0, memory, 0));
    ok(upload(base, values_of(npu.rank, 50)));
    if (npu.rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    ok(HcclAllReduce(base, base, 50, int32, HCCL_REDUCE_SUM, npu.comm, npu.stream));
    ok(aclrtUnmapMem(base));
    ok(aclrtMapMem(base, granule, 0, memory, 0));
    EXPECT_EQ(download(base, 50), sum_of({0, 1}, 50));
    ok(aclrtUnmapMem(base));
    ok(aclrtFreePhysical(memory));
    ok(aclrtReleaseMemAddress(base));
  });
}

void check_all_gather_add(const Npu& npu, char* memory) {
  const auto tensor = [](std::int64_t size, void* data) {
    return aclCreateTensor(&size, 1, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, &size, 1, data);
  };
  ok(upload(memory, std::vector<float>{1.F + static_cast<float>(npu.rank), 10, 20}));
  const std::array tensors{tensor(1, memory), tensor(2, memory + 4), tensor(2, memory + 12)};
  std::uint64_t workspace = 0;
  aclOpExecutor* executor = nullptr;
  ok(aclnnAllGatherAddGetWorkspaceSize(tensors[0], tensors[1], name_of(npu.comm).data(), 2,
                                       tensors[2], nullptr, &workspace, &executor));
  ok(aclnnAllGatherAdd(nullptr, 0, executor, npu.stream));
  npu.synchronize();
  EXPECT_EQ(download<float>(memory + 12, 2), (std::vector<float>{11, 22}));
  for (const aclTensor* each : tensors) ok(aclDestroyTensor(each));
}

TEST(VirtualMemory, RangesAndWindowsServeCallsAcrossMappings) {
  Npus(2).on_threads([](const Npu& npu) {
    const auto [rank, size, comm, stream, context] = npu;
    char* const base = new_reservation(3 * granule);
    const std::array memory{new_physical(granule, rank), new_physical(granule, rank)};
    HcclCommSymWindow window = nullptr;
    refused(HcclCommSymWinRegister(comm, base, granule, &window, 1), HCCL_E_PARA, {"is mapped"});
    refused(HcclCommSymWinRegister(comm, &window, 8, &window, 1), HCCL_E_PARA, {"device memory"});
    refused(HcclCommSetMemoryRange(comm, &window, 8, 0, 0), HCCL_E_PARA,
            {"aclrtReserveMemAddress"});
    refused(HcclCommActivateCommMemory(comm, base, granule, 0, memory[0], 0), HCCL_E_PARA,
            {"HcclCommSetMemoryRange"});
    ok(HcclCommSetMemoryRange(comm, base, 2 * granule, 0, 0));
    refused(HcclCommSetMemoryRange(comm, base + granule, granule, 0, 0), HCCL_E_PARA, {"overlaps"});

    // The program maps the first part, and leaves the second to HCCL.
    ok(aclrtMapMem(base, granule, 0, memory[0], 0));
    refused(HcclCommActivateCommMemory(comm, base, granule, 0, memory[1], 0), HCCL_E_PARA,
            {"already mapped"});
    for (const int part : {0, 1}) {
      ok(HcclCommActivateCommMemory(comm, base + part * granule, granule, 0, memory[part], 0));
    }
    refused(HcclCommActivateCommMemory(comm, base, granule, 0, memory[0], 0), HCCL_E_PARA,
            {"already active"});
    ok(HcclCommSymWinRegister(comm, base, 2 * granule, &window, 1));

    constexpr std::size_t count = 200'000;
    char* const data = base + granule - count * 2;
    ok(upload(data, values_of(rank, count)));
    ok(HcclAllReduce(data, data, count, int32, HCCL_REDUCE_SUM, comm, stream));
    npu.synchronize();
    EXPECT_TRUE(download(data, count) == sum_of({0, 1}, count));
    check_all_gather_add(npu, base + granule - 8);

    ok(HcclCommSymWinDeregister(window));
    refused(HcclCommSymWinDeregister(window), HCCL_E_PARA, {"not a valid window"});
    refused(HcclCommUnsetMemoryRange(comm, base), HCCL_E_PARA, {"is active"});
    for (const int part : {0, 1}) ok(HcclCommDeactivateCommMemory(comm, base + part * granule));
    refused(HcclCommDeactivateCommMemory(comm, base), HCCL_E_PARA, {"no active memory"});
    ok(HcclCommUnsetMemoryRange(comm, base));
    refused(HcclCommUnsetMemoryRange(comm, base), HCCL_E_PARA, {"no range"});
    ok(aclrtUnmapMem(base));
    for (aclrtDrvMemHandle each : memory) ok(aclrtFreePhysical(each));
    ok(aclrtReleaseMemAddress(base));
  });
}

}  // namespace
}  // namespace shoal::test
