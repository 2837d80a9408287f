// Functions that programs link, and call only under options that Shoal cannot serve.
#include <acl/acl_prof.h>

#include "errors.hpp"

namespace {

shoal::ascend::ResultCodes unsupported(const char* function, std::string_view feature) {
  return shoal::ascend::guarded(function, [&] {
    refuse(shoal::ascend::codes::unsupported, "{} is not supported by Shoal.", feature);
  });
}

aclError no_virtual_memory(const char* function) {
  return unsupported(function, "virtual memory").acl;
}

HcclResult no_registration(const char* function) {
  return unsupported(function, "registering memory, which buffers from aclrtMalloc do not need,")
      .hccl;
}

aclError no_profiling(const char* function) {
  unsupported(function, "profiling");
  return ACL_ERROR_API_NOT_SUPPORT;
}

}  // namespace

aclError aclrtReserveMemAddress(void**, size_t, size_t, void*, uint64_t) {
  return no_virtual_memory(__func__);
}
aclError aclrtReleaseMemAddress(void*) { return no_virtual_memory(__func__); }
aclError aclrtMallocPhysical(aclrtDrvMemHandle*, size_t, const aclrtPhysicalMemProp*, uint64_t) {
  return no_virtual_memory(__func__);
}
aclError aclrtFreePhysical(aclrtDrvMemHandle) { return no_virtual_memory(__func__); }
aclError aclrtMapMem(void*, size_t, size_t, aclrtDrvMemHandle, uint64_t) {
  return no_virtual_memory(__func__);
}
aclError aclrtUnmapMem(void*) { return no_virtual_memory(__func__); }
aclError aclrtMemGetAllocationGranularity(aclrtPhysicalMemProp*, aclrtMemGranularityOptions,
                                          size_t*) {
  return no_virtual_memory(__func__);
}

HcclResult HcclCommSetMemoryRange(HcclComm, void*, size_t, size_t, uint64_t) {
  return no_registration(__func__);
}
HcclResult HcclCommUnsetMemoryRange(HcclComm, void*) { return no_registration(__func__); }
HcclResult HcclCommActivateCommMemory(HcclComm, void*, size_t, size_t, aclrtDrvMemHandle,
                                      uint64_t) {
  return no_registration(__func__);
}
HcclResult HcclCommDeactivateCommMemory(HcclComm, void*) { return no_registration(__func__); }
HcclResult HcclCommSymWinRegister(HcclComm, void*, uint64_t, HcclCommSymWindow*, uint32_t) {
  return no_registration(__func__);
}
HcclResult HcclCommSymWinDeregister(HcclCommSymWindow) { return no_registration(__func__); }

aclError aclprofInit(const char*, size_t) { return no_profiling(__func__); }
aclError aclprofFinalize() { return no_profiling(__func__); }
aclError aclprofDestroyConfig(const aclprofConfig*) { return no_profiling(__func__); }
aclError aclprofStart(const aclprofConfig*) { return no_profiling(__func__); }
aclError aclprofStop(const aclprofConfig*) { return no_profiling(__func__); }
aclprofConfig* aclprofCreateConfig(uint32_t*, uint32_t, aclprofAicoreMetrics,
                                   const aclprofAicoreEvents*, uint64_t) {
  no_profiling(__func__);
  return nullptr;
}
