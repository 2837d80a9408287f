/* The AllGatherMatmul operator. */
#ifndef SHOAL_ACLNN_ALL_GATHER_MATMUL_H_
#define SHOAL_ACLNN_ALL_GATHER_MATMUL_H_

#include "../aclnn/aclnn_base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* gatherOut is the ranks' x1 joined along dimension 0, and output is that times x2, plus bias.
 * gatherOut and bias may be null, and x2 may be a transposed view. gatherIndex is 0. */
aclnnStatus aclnnAllGatherMatmulGetWorkspaceSize(const aclTensor* x1, const aclTensor* x2,
                                                 const aclTensor* bias, const char* group,
                                                 int64_t gatherIndex, int64_t commTurn,
                                                 int64_t streamMode, const aclTensor* output,
                                                 const aclTensor* gatherOut,
                                                 uint64_t* workspaceSize, aclOpExecutor** executor);
aclnnStatus aclnnAllGatherMatmul(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                 aclrtStream stream);

#ifdef __cplusplus
}
#endif

#endif
