/* The MoeDistributeCombineV2 operator. */
#ifndef SHOAL_ACLNN_MOE_DISTRIBUTE_COMBINE_V2_H_
#define SHOAL_ACLNN_MOE_DISTRIBUTE_COMBINE_V2_H_

#include "../aclnn/aclnn_base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sends the rows of expandX back. Each row of out is the sum of its token's rows, times
 * expertScales, plus the shared experts' rows and sharedExpertX. expertIds and xActiveMask are
 * those of the dispatch. activationScale, weightScale and groupList are reserved, and must be null.
 * tpSendCounts, xActiveMask, expandScales and sharedExpertX may be null. */
aclnnStatus aclnnMoeDistributeCombineV2GetWorkspaceSize(
    const aclTensor* expandX, const aclTensor* expertIds, const aclTensor* assistInfoForCombine,
    const aclTensor* epSendCounts, const aclTensor* expertScales, const aclTensor* tpSendCounts,
    const aclTensor* xActiveMask, const aclTensor* activationScale, const aclTensor* weightScale,
    const aclTensor* groupList, const aclTensor* expandScales, const aclTensor* sharedExpertX,
    const char* groupEp, int64_t epWorldSize, int64_t epRankId, int64_t moeExpertNum,
    const char* groupTp, int64_t tpWorldSize, int64_t tpRankId, int64_t expertShardType,
    int64_t sharedExpertNum, int64_t sharedExpertRankNum, int64_t globalBs, int64_t outDtype,
    int64_t commQuantMode, int64_t groupListType, const char* commAlg, const aclTensor* out,
    uint64_t* workspaceSize, aclOpExecutor** executor);
aclnnStatus aclnnMoeDistributeCombineV2(void* workspace, uint64_t workspaceSize,
                                        aclOpExecutor* executor, aclrtStream stream);

#ifdef __cplusplus
}
#endif

#endif
