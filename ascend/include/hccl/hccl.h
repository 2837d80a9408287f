/* Shoal's form of the HCCL interface. docs/ascend.md says what each function does. */
#ifndef SHOAL_HCCL_H_
#define SHOAL_HCCL_H_

#include <string.h>

#include "../acl/acl.h"
#include "hccl_types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The function fills in the 312 bytes that clients in other languages declare. The macro fills in
 * the whole structure. */
void HcclCommConfigInit(HcclCommConfig* config);
static inline void shoal_init_whole_config(HcclCommConfig* config) {
  const size_t size = sizeof *config;
  if (!config) return;
  (HcclCommConfigInit)(config);
  memcpy(config->reserved, &size, sizeof size);
  config->hcclSymWinMaxMemSizePerRank = 0;
}
#define HcclCommConfigInit(config) shoal_init_whole_config(config)

/* Communicators. Those from root info or a rank table block until all ranks have joined. */

HcclResult HcclGetRootInfo(HcclRootInfo* rootInfo);
HcclResult HcclCommInitRootInfo(uint32_t nRanks, const HcclRootInfo* rootInfo, uint32_t rank,
                                HcclComm* comm);
HcclResult HcclCommInitRootInfoConfig(uint32_t nRanks, const HcclRootInfo* rootInfo, uint32_t rank,
                                      const HcclCommConfig* config, HcclComm* comm);
/* A null or empty path stands for RANK_TABLE_FILE. */
HcclResult HcclCommInitClusterInfo(const char* clusterInfo, uint32_t rank, HcclComm* comm);
HcclResult HcclCommInitClusterInfoConfig(const char* clusterInfo, uint32_t rank,
                                         HcclCommConfig* config, HcclComm* comm);
HcclResult HcclCommInitAll(uint32_t ndev, int32_t* devices, HcclComm* comms);
/* Only members call, and none waits. The caller is rankIds[subCommRankId] of the parent. */
HcclResult HcclCreateSubCommConfig(HcclComm* comm, uint32_t rankNum, uint32_t* rankIds,
                                   uint64_t subCommId, uint32_t subCommRankId,
                                   HcclCommConfig* config, HcclComm* subComm);
/* Waits for unfinished operators. If their stream has timed out, aborts them after two seconds. */
HcclResult HcclCommDestroy(HcclComm comm);

HcclResult HcclGetRankSize(HcclComm comm, uint32_t* rankSize);
HcclResult HcclGetRankId(HcclComm comm, uint32_t* rank);
/* Writes at most COMM_NAME_MAX_LENGTH bytes. */
HcclResult HcclGetCommName(HcclComm comm, char* commName);
HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult* asyncError);
const char* HcclGetErrorString(HcclResult code);
/* For the communicators that are made afterwards. */
HcclResult HcclSetConfig(HcclConfig config, HcclConfigValue configValue);
uint32_t HcclGetCommConfigCapability(void);

/* Operators are enqueued on a stream, and never wait. With a null stream, on a thread that has
 * no device, they block instead. Counts are in elements. Arrays of counts and displacements hold
 * uint64_t, and may be reused on return. */

HcclResult HcclAllReduce(void* sendBuf, void* recvBuf, uint64_t count, HcclDataType dataType,
                         HcclReduceOp op, HcclComm comm, aclrtStream stream);
HcclResult HcclReduce(void* sendBuf, void* recvBuf, uint64_t count, HcclDataType dataType,
                      HcclReduceOp op, uint32_t root, HcclComm comm, aclrtStream stream);
HcclResult HcclReduceScatter(void* sendBuf, void* recvBuf, uint64_t recvCount,
                             HcclDataType dataType, HcclReduceOp op, HcclComm comm,
                             aclrtStream stream);
HcclResult HcclReduceScatterV(void* sendBuf, const void* sendCounts, const void* sendDispls,
                              void* recvBuf, uint64_t recvCount, HcclDataType dataType,
                              HcclReduceOp op, HcclComm comm, aclrtStream stream);
HcclResult HcclAllGather(void* sendBuf, void* recvBuf, uint64_t sendCount, HcclDataType dataType,
                         HcclComm comm, aclrtStream stream);
HcclResult HcclAllGatherV(void* sendBuf, uint64_t sendCount, void* recvBuf, const void* recvCounts,
                          const void* recvDispls, HcclDataType dataType, HcclComm comm,
                          aclrtStream stream);
HcclResult HcclBroadcast(void* buf, uint64_t count, HcclDataType dataType, uint32_t root,
                         HcclComm comm, aclrtStream stream);
HcclResult HcclScatter(void* sendBuf, void* recvBuf, uint64_t recvCount, HcclDataType dataType,
                       uint32_t root, HcclComm comm, aclrtStream stream);
HcclResult HcclAlltoAll(const void* sendBuf, uint64_t sendCount, HcclDataType sendType,
                        const void* recvBuf, uint64_t recvCount, HcclDataType recvType,
                        HcclComm comm, aclrtStream stream);
HcclResult HcclAlltoAllV(const void* sendBuf, const void* sendCounts, const void* sendDispls,
                         HcclDataType sendType, const void* recvBuf, const void* recvCounts,
                         const void* recvDispls, HcclDataType recvType, HcclComm comm,
                         aclrtStream stream);
/* Row i of the matrix has what rank i sends to each rank. The buffers are packed. */
HcclResult HcclAlltoAllVC(const void* sendBuf, const void* sendCountMatrix, HcclDataType sendType,
                          const void* recvBuf, HcclDataType recvType, HcclComm comm,
                          aclrtStream stream);
HcclResult HcclSend(void* sendBuf, uint64_t count, HcclDataType dataType, uint32_t destRank,
                    HcclComm comm, aclrtStream stream);
HcclResult HcclRecv(void* recvBuf, uint64_t count, HcclDataType dataType, uint32_t srcRank,
                    HcclComm comm, aclrtStream stream);
/* The items start together, so none can block another. */
HcclResult HcclBatchSendRecv(HcclSendRecvItem* sendRecvInfo, uint32_t itemNum, HcclComm comm,
                             aclrtStream stream);
HcclResult HcclBarrier(HcclComm comm, aclrtStream stream);

/* Registered memory. A range lies in reserved addresses, and a window in device memory. None of
 * these waits for a peer. */

HcclResult HcclCommSetMemoryRange(HcclComm comm, void* base, size_t size, size_t alignment,
                                  uint64_t flags);
HcclResult HcclCommUnsetMemoryRange(HcclComm comm, void* base);
HcclResult HcclCommActivateCommMemory(HcclComm comm, void* pointer, size_t size, size_t offset,
                                      aclrtDrvMemHandle handle, uint64_t flags);
HcclResult HcclCommDeactivateCommMemory(HcclComm comm, void* pointer);
HcclResult HcclCommSymWinRegister(HcclComm comm, void* pointer, uint64_t size,
                                  HcclCommSymWindow* window, uint32_t flag);
HcclResult HcclCommSymWinDeregister(HcclCommSymWindow window);

#ifdef __cplusplus
}
#endif

#endif
