/* Shoal's form of the Ascend runtime interface. docs/ascend.md says what each function does. */
#ifndef SHOAL_ACL_H_
#define SHOAL_ACL_H_

#include "acl_base.h"
#include "acl_rt.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Optional. The configuration file is not read. */
aclError aclInit(const char* configPath);
aclError aclFinalize(void);
/* The message of this thread's latest failure in any of the interfaces, or "". */
const char* aclGetRecentErrMsg(void);

#ifdef __cplusplus
}
#endif

#endif
