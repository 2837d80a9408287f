/* The types and result codes of the HCCL interface. */
#ifndef SHOAL_HCCL_TYPES_H_
#define SHOAL_HCCL_TYPES_H_

#include <stdint.h>

typedef enum {
  HCCL_SUCCESS = 0,
  HCCL_E_PARA = 1,
  HCCL_E_PTR,
  HCCL_E_MEMORY,
  HCCL_E_INTERNAL,
  HCCL_E_NOT_SUPPORT = 5,
  HCCL_E_NOT_FOUND,
  HCCL_E_UNAVAIL,
  HCCL_E_SYSCALL,
  HCCL_E_TIMEOUT = 9,
  HCCL_E_OPEN_FILE_FAILURE,
  HCCL_E_TCP_CONNECT,
  HCCL_E_ROCE_CONNECT,
  HCCL_E_TCP_TRANSFER,
  HCCL_E_ROCE_TRANSFER,
  HCCL_E_RUNTIME = 15,
  HCCL_E_DRV,
  HCCL_E_PROFILING,
  HCCL_E_CCE,
  HCCL_E_NETWORK,
  HCCL_E_AGAIN = 20,
  HCCL_E_REMOTE = 21,
  HCCL_E_RESERVED
} HcclResult;

typedef enum {
  HCCL_DATA_TYPE_INT8 = 0,
  HCCL_DATA_TYPE_INT16,
  HCCL_DATA_TYPE_INT32,
  HCCL_DATA_TYPE_FP16,
  HCCL_DATA_TYPE_FP32,
  HCCL_DATA_TYPE_INT64 = 5,
  HCCL_DATA_TYPE_UINT64,
  HCCL_DATA_TYPE_UINT8,
  HCCL_DATA_TYPE_UINT16,
  HCCL_DATA_TYPE_UINT32,
  HCCL_DATA_TYPE_FP64 = 10,
  HCCL_DATA_TYPE_BFP16,
  /* These are moved, but not reduced. */
  HCCL_DATA_TYPE_INT128 = 12,
  HCCL_DATA_TYPE_HIF8 = 14,
  HCCL_DATA_TYPE_FP8E4M3,
  HCCL_DATA_TYPE_FP8E5M2,
  HCCL_DATA_TYPE_FP8E8M0,
  HCCL_DATA_TYPE_RESERVED
} HcclDataType;

typedef enum {
  HCCL_REDUCE_SUM = 0,
  HCCL_REDUCE_PROD,
  HCCL_REDUCE_MAX,
  HCCL_REDUCE_MIN,
  HCCL_REDUCE_RESERVED
} HcclReduceOp;

typedef void* HcclComm;
typedef void* HcclCommSymWindow;

#define HCCL_ROOT_INFO_BYTES 4108u
/* With the terminating zero. */
#define COMM_NAME_MAX_LENGTH 128u
#define UDI_MAX_LENGTH 128u

typedef struct HcclRootInfoDef {
  char internal[HCCL_ROOT_INFO_BYTES];
} HcclRootInfo;

typedef enum { HCCL_SEND = 0, HCCL_RECV = 1, HCCL_SEND_RECV_RESERVED } HcclSendRecvType;

typedef struct HcclSendRecvItemDef {
  HcclSendRecvType sendRecvType;
  void* buf;
  uint64_t count;
  HcclDataType dataType;
  uint32_t remoteRank;
} HcclSendRecvItem;

typedef enum { HCCL_DETERMINISTIC = 0, HCCL_CONFIG_RESERVED } HcclConfig;

typedef union HcclConfigValue {
  int32_t value;
} HcclConfigValue;

#define HCCL_COMM_CONFIG_MAGIC_WORD 0xF0F0F0F0u
#define HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET 0xFFFFFFFFu
#define HCCL_COMM_DETERMINISTIC_CONFIG_NOT_SET 0xFFFFFFFFu

typedef struct HcclCommConfigDef {
  /* A size_t of the structure's size, beyond which nothing is read; the magic word; a 32-bit
   * version; eight zeros. */
  char reserved[24];
  uint32_t hcclBufferSize;
  uint32_t hcclDeterministic;
  char hcclCommName[COMM_NAME_MAX_LENGTH];
  /* The rest have no effect. */
  char hcclUdi[UDI_MAX_LENGTH];
  uint32_t hcclOpExpansionMode;
  uint32_t hcclRdmaTrafficClass;
  uint32_t hcclRdmaServiceLevel;
  uint32_t hcclWorldRankID;
  uint64_t hcclJobID;
  uint64_t hcclSymWinMaxMemSizePerRank;
} HcclCommConfig;

#endif
