// AllGatherAdd with a thread for each rank, in the one case that the hardware takes:
//
//   c++ all_gather_add.cpp -I$ASCEND_HOME_PATH/include -L$ASCEND_HOME_PATH/lib64
//       -lopapi -lnnopbase -lhccl -lascendcl -pthread
#include <acl/acl.h>
#include <aclnn/opdev/fp16_t.h>
#include <aclnnop/aclnn_all_gather_add.h>
#include <hccl/hccl.h>

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

using Halves = std::vector<op::fp16_t>;
constexpr int ranks = 2;
constexpr int rows = 240;
constexpr int columns = 256;

void check(int code) {
  if (code == 0) return;
  std::fprintf(stderr, "error %d: %s\n", code, aclGetRecentErrMsg());
  std::exit(1);
}

// A float16 matrix on the current device.
class Matrix {
 public:
  explicit Matrix(const Halves& values) : bytes_(values.size() * sizeof(op::fp16_t)) {
    const int64_t shape[] = {static_cast<int64_t>(values.size() / columns), columns};
    const int64_t strides[] = {columns, 1};
    check(aclrtMalloc(&data_, bytes_, ACL_MEM_MALLOC_HUGE_FIRST));
    check(aclrtMemcpy(data_, bytes_, values.data(), bytes_, ACL_MEMCPY_HOST_TO_DEVICE));
    tensor = aclCreateTensor(shape, 2, ACL_FLOAT16, strides, 0, ACL_FORMAT_ND, shape, 2, data_);
  }
  Matrix(const Matrix&) = delete;
  ~Matrix() {
    check(aclDestroyTensor(tensor));
    check(aclrtFree(data_));
  }

  Halves read() const {
    Halves values(bytes_ / sizeof(op::fp16_t));
    check(aclrtMemcpy(values.data(), bytes_, data_, bytes_, ACL_MEMCPY_DEVICE_TO_HOST));
    return values;
  }

  aclTensor* tensor = nullptr;

 private:
  size_t bytes_;
  void* data_ = nullptr;
};

// Rows from `first` on, of a matrix that every rank can compute.
Halves some_rows(int first, int count, float scale) {
  Halves values;
  values.reserve(count * columns);
  for (int i = first * columns; i < (first + count) * columns; ++i) {
    values.emplace_back(static_cast<float>(i % 1009) * scale);
  }
  return values;
}

void run_rank(int rank, HcclComm comm, aclrtStream stream) {
  check(aclrtSetDevice(rank));
  const Halves whole = some_rows(0, ranks * rows, 0.1F);
  const Halves addend = some_rows(rank, ranks * rows, -0.03F);
  const Matrix a(some_rows(rank * rows, rows, 0.1F));
  const Matrix b(addend);
  const Matrix c{Halves(whole.size())};
  const Matrix gathered{Halves(whole.size())};

  char group[COMM_NAME_MAX_LENGTH];
  uint64_t workspace_size = 0;
  void* workspace = nullptr;
  aclOpExecutor* executor = nullptr;
  check(HcclGetCommName(comm, group));
  check(aclnnAllGatherAddGetWorkspaceSize(a.tensor, b.tensor, group, ranks, c.tensor,
                                          gathered.tensor, &workspace_size, &executor));
  if (workspace_size > 0) check(aclrtMalloc(&workspace, workspace_size, ACL_MEM_MALLOC_HUGE_FIRST));
  check(aclnnAllGatherAdd(workspace, workspace_size, executor, stream));
  check(aclrtSynchronizeStreamWithTimeout(stream, 10000));

  const Halves sums = c.read();
  const Halves parts = gathered.read();
  int wrong = 0;
  for (size_t i = 0; i < whole.size(); ++i) {
    wrong += parts[i] != whole[i] || sums[i] != whole[i] + addend[i];
  }
  std::printf("rank %d: %d of %zu wrong\n", rank, wrong, sums.size());
  check(HcclCommDestroy(comm));
  if (workspace != nullptr) check(aclrtFree(workspace));
  check(aclrtDestroyStream(stream));
  check(aclrtResetDevice(rank));
}

}  // namespace

int main() {
  int32_t devices[ranks];
  aclrtStream streams[ranks];
  HcclComm comms[ranks];
  check(aclInit(nullptr));
  for (int rank = 0; rank < ranks; ++rank) {
    devices[rank] = rank;
    check(aclrtSetDevice(rank));
    check(aclrtCreateStream(&streams[rank]));
  }
  check(HcclCommInitAll(ranks, devices, comms));

  std::thread threads[ranks];
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::thread(run_rank, rank, comms[rank], streams[rank]);
  }
  for (std::thread& thread : threads) thread.join();
  check(aclFinalize());
}
