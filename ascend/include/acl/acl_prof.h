/* Profiling is not supported: these return ACL_ERROR_API_NOT_SUPPORT, or null. */
#ifndef SHOAL_ACL_PROF_H_
#define SHOAL_ACL_PROF_H_

#include "acl_base.h"

#ifdef __cplusplus
extern "C" {
#endif

#define ACL_PROF_ACL_API 0x1ull
#define ACL_PROF_TASK_TIME 0x2ull
#define ACL_PROF_AICORE_METRICS 0x4ull
#define ACL_PROF_AICPU 0x8ull
#define ACL_PROF_HCCL_TRACE 0x20ull
#define ACL_PROF_MSPROFTX 0x80ull
#define ACL_PROF_RUNTIME_API 0x100ull

typedef enum { ACL_AICORE_PIPE_UTILIZATION = 1 } aclprofAicoreMetrics;
typedef struct aclprofConfig aclprofConfig;
typedef struct aclprofAicoreEvents aclprofAicoreEvents;

aclError aclprofInit(const char* path, size_t length);
aclError aclprofFinalize(void);
aclprofConfig* aclprofCreateConfig(uint32_t* devices, uint32_t count, aclprofAicoreMetrics metrics,
                                   const aclprofAicoreEvents* events, uint64_t what);
aclError aclprofDestroyConfig(const aclprofConfig* config);
aclError aclprofStart(const aclprofConfig* config);
aclError aclprofStop(const aclprofConfig* config);

#ifdef __cplusplus
}
#endif

#endif
