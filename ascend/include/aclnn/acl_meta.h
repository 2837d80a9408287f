/* Tensors and executors for the operators of aclnnop/.
 *
 * An operator has two phases. aclnnXGetWorkspaceSize checks its arguments and makes an executor,
 * without communicating. aclnnX adds it to a stream, and releases the executor. The tensors may be
 * destroyed once the first has returned, but their memory belongs to the stream's work. */
#ifndef SHOAL_ACL_META_H_
#define SHOAL_ACL_META_H_

#include "../acl/acl.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t aclnnStatus;
typedef struct aclTensor aclTensor;
typedef struct aclOpExecutor aclOpExecutor;

#define ACLNN_SUCCESS 0
#define ACLNN_ERR_PARAM_NULLPTR 161001
#define ACLNN_ERR_PARAM_INVALID 161002
#define ACLNN_ERR_RUNTIME_ERROR 361001

/* A view of `data`, or null on failure. Strides and the offset are in elements, and null strides
 * mean row-major order. */
aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType,
                           const int64_t* strides, int64_t offset, aclFormat format,
                           const int64_t* storageDims, uint64_t storageDimsNum, void* data);
aclnnStatus aclDestroyTensor(const aclTensor* tensor);

#ifdef __cplusplus
}
#endif

#endif
