// Functions that programs link, and call only under options that Shoal cannot serve.
#include <acl/acl_prof.h>

#include "errors.hpp"

namespace {

aclError no_profiling(const char* function) {
  shoal::ascend::guarded(function, [] {
    refuse(shoal::ascend::codes::unsupported, "profiling is not supported by Shoal.");
  });
  return ACL_ERROR_API_NOT_SUPPORT;
}

}  // namespace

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
