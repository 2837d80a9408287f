/* The MatmulReduceScatter operator. */
#ifndef SHOAL_ACLNN_MATMUL_REDUCE_SCATTER_H_
#define SHOAL_ACLNN_MATMUL_REDUCE_SCATTER_H_

#include "../aclnn/aclnn_base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* output is this rank's rows of the sum of each rank's x1 times x2 plus bias. bias may be null, and
 * x2 may be a transposed view. reduceOp is "sum". */
aclnnStatus aclnnMatmulReduceScatterGetWorkspaceSize(const aclTensor* x1, const aclTensor* x2,
                                                     const aclTensor* bias, const char* group,
                                                     const char* reduceOp, int64_t commTurn,
                                                     int64_t streamMode, const aclTensor* output,
                                                     uint64_t* workspaceSize,
                                                     aclOpExecutor** executor);
aclnnStatus aclnnMatmulReduceScatter(void* workspace, uint64_t workspaceSize,
                                     aclOpExecutor* executor, aclrtStream stream);

#ifdef __cplusplus
}
#endif

#endif
