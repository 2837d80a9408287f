/* The MoeDistributeDispatchV2 operator. */
#ifndef SHOAL_ACLNN_MOE_DISTRIBUTE_DISPATCH_V2_H_
#define SHOAL_ACLNN_MOE_DISTRIBUTE_DISPATCH_V2_H_

#include "../aclnn/aclnn_base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sends each row of x to the experts that expertIds names. expandX gets this rank's rows, by local
 * expert, then source rank, then token. expertTokenNums gets each local expert's number of rows
 * (expertTokenNumsType 1) or their running sum (0), and epRecvCounts the running sum by expert and
 * source. With quantMode 2, expandX is int8 and dynamicScales gets each row's scale.
 * scales, xActiveMask and expertScales may be null. */
aclnnStatus aclnnMoeDistributeDispatchV2GetWorkspaceSize(
    const aclTensor* x, const aclTensor* expertIds, const aclTensor* scales,
    const aclTensor* xActiveMask, const aclTensor* expertScales, const char* groupEp,
    int64_t epWorldSize, int64_t epRankId, int64_t moeExpertNum, const char* groupTp,
    int64_t tpWorldSize, int64_t tpRankId, int64_t expertShardType, int64_t sharedExpertNum,
    int64_t sharedExpertRankNum, int64_t quantMode, int64_t globalBs, int64_t expertTokenNumsType,
    const char* commAlg, const aclTensor* expandX, const aclTensor* dynamicScales,
    const aclTensor* assistInfoForCombine, const aclTensor* expertTokenNums,
    const aclTensor* epRecvCounts, const aclTensor* tpRecvCounts, const aclTensor* expandScales,
    uint64_t* workspaceSize, aclOpExecutor** executor);
aclnnStatus aclnnMoeDistributeDispatchV2(void* workspace, uint64_t workspaceSize,
                                         aclOpExecutor* executor, aclrtStream stream);

#ifdef __cplusplus
}
#endif

#endif
