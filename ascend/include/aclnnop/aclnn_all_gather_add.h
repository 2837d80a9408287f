/* The AllGatherAdd operator. */
#ifndef SHOAL_ACLNN_ALL_GATHER_ADD_H_
#define SHOAL_ACLNN_ALL_GATHER_ADD_H_

#include "../aclnn/aclnn_base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* gatherOut, which may be null, is the ranks' a joined along dimension 0, and cOut is that plus b.
 * group is a name from HcclGetCommName. */
aclnnStatus aclnnAllGatherAddGetWorkspaceSize(const aclTensor* a, const aclTensor* b, char* group,
                                              int64_t rankSize, const aclTensor* cOut,
                                              const aclTensor* gatherOut, uint64_t* workspaceSize,
                                              aclOpExecutor** executor);
aclnnStatus aclnnAllGatherAdd(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                              aclrtStream stream);

#ifdef __cplusplus
}
#endif

#endif
