/* An all-reduce in C, with a process for each rank of a table:
 *
 *   cc all_reduce.c -I$ASCEND_HOME_PATH/include -L$ASCEND_HOME_PATH/lib64 -lhccl -lascendcl
 *   mpirun -n 2 ./a.out ranks.json
 */
#include <acl/acl.h>
#include <hccl/hccl.h>
#include <stdio.h>
#include <stdlib.h>

enum { count = 1000 };

static void check(int code) {
  if (code == 0) return;
  fprintf(stderr, "error %d: %s\n", code, aclGetRecentErrMsg());
  exit(1);
}

static int rank_from_launcher(void) {
  const char* names[] = {"RANK_ID", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"};
  for (size_t i = 0; i < sizeof names / sizeof *names; ++i) {
    const char* value = getenv(names[i]);
    if (value != NULL) return atoi(value);
  }
  return 0;
}

int main(int argc, char** argv) {
  const int rank = rank_from_launcher();
  float values[count];
  for (int i = 0; i < count; ++i) values[i] = (float)(i * (rank + 1));

  aclrtStream stream;
  HcclComm comm;
  void* buffer;
  check(aclInit(NULL));
  check(aclrtSetDevice(rank));
  check(aclrtCreateStream(&stream));
  check(HcclCommInitClusterInfo(argc > 1 ? argv[1] : NULL, (uint32_t)rank, &comm));
  check(aclrtMalloc(&buffer, sizeof values, ACL_MEM_MALLOC_HUGE_FIRST));

  check(aclrtMemcpy(buffer, sizeof values, values, sizeof values, ACL_MEMCPY_HOST_TO_DEVICE));
  check(HcclAllReduce(buffer, buffer, count, HCCL_DATA_TYPE_FP32, HCCL_REDUCE_SUM, comm, stream));
  check(aclrtSynchronizeStream(stream));
  check(aclrtMemcpy(values, sizeof values, buffer, sizeof values, ACL_MEMCPY_DEVICE_TO_HOST));
  printf("rank %d: %g %g %g ... %g\n", rank, values[0], values[1], values[2], values[count - 1]);

  check(aclrtFree(buffer));
  check(HcclCommDestroy(comm));
  check(aclrtDestroyStream(stream));
  check(aclrtResetDevice(rank));
  check(aclFinalize());
  return 0;
}
