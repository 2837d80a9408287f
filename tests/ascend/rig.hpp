// Helpers for tests that use the Ascend interfaces as a host program does.
#pragma once

#include <hccl/hccl.h>

#include <cstdlib>
#include <numeric>

#include "support/ranks.hpp"

namespace shoal::test {

using Ints = std::vector<std::int32_t>;
inline constexpr HcclDataType int32 = HCCL_DATA_TYPE_INT32;

// Throws unless a call of any of the interfaces succeeded.
inline void ok(int code) {
  if (code != 0) throw std::runtime_error(std::to_string(code) + " from " + aclGetRecentErrMsg());
}

// Checks a call's code, and the words of its message.
inline void refused(int code, int expected, Words words = {}, int line = __builtin_LINE(),
                    const char* file = __builtin_FILE()) {
  const testing::ScopedTrace trace(file, line, aclGetRecentErrMsg());
  EXPECT_EQ(code, expected);
  EXPECT_TRUE(contains(aclGetRecentErrMsg(), words));
}

// Sets an environment variable while it lives.
struct Variable {
  Variable(const char* name, const std::string& value) : name(name) {
    setenv(name, value.c_str(), 1);
  }
  Variable(const Variable&) = delete;
  ~Variable() { unsetenv(name); }
  const char* name;
};

// Memory of the current device.
template <class T>
class OnDevice {
 public:
  explicit OnDevice(const std::vector<T>& values) : count_(values.size()) {
    ok(aclrtMalloc(&data_, std::max<std::size_t>(bytes(), 1), ACL_MEM_MALLOC_HUGE_FIRST));
    ok(aclrtMemcpy(data_, bytes(), values.data(), bytes(), ACL_MEMCPY_HOST_TO_DEVICE));
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() { EXPECT_EQ(aclrtFree(data_), ACL_SUCCESS); }

  operator void*() const { return data_; }
  T* at(std::size_t index) const { return static_cast<T*>(data_) + index; }
  std::size_t bytes() const { return count_ * sizeof(T); }
  std::vector<T> read() const {
    std::vector<T> values(count_);
    ok(aclrtMemcpy(values.data(), bytes(), data_, bytes(), ACL_MEMCPY_DEVICE_TO_HOST));
    return values;
  }

 private:
  void* data_ = nullptr;
  std::size_t count_;
};
using DeviceInts = OnDevice<std::int32_t>;

inline aclrtStream new_stream() {
  aclrtStream stream = nullptr;
  ok(aclrtCreateStream(&stream));
  return stream;
}

struct Npu {
  int rank;
  int size;
  HcclComm comm;
  aclrtStream stream;

  void use() const { ok(aclrtSetCurrentContext(context)); }
  void synchronize() const { ok(aclrtSynchronizeStream(stream)); }
  aclrtContext context = nullptr;
};

// Ranks that one thread makes, each with a device and a stream. Device 0 is left current.
struct Npus : std::vector<Npu> {
  explicit Npus(int ranks) {
    Ints devices(ranks);
    std::iota(devices.begin(), devices.end(), 0);
    std::vector<HcclComm> comms(ranks);
    ok(HcclCommInitAll(ranks, devices.data(), comms.data()));
    for (const int rank : devices) {
      ok(aclrtSetDevice(rank));
      push_back({rank, ranks, comms[rank], new_stream()});
      ok(aclrtGetCurrentContext(&back().context));
    }
    front().use();
  }
  Npus(const Npus&) = delete;
  // Tests may have destroyed some of these.
  ~Npus() {
    for (const Npu& each : *this) {
      HcclCommDestroy(each.comm);
      aclrtDestroyStream(each.stream);
      aclrtResetDevice(each.rank);
    }
  }
  void on_threads(const std::function<void(const Npu&)>& body) const {
    in_parallel(static_cast<int>(size()), [&](int rank) {
      at(rank).use();
      body(at(rank));
    });
  }
};

// Values that differ by rank and by position.
inline Ints values_of(int rank, std::size_t count, std::size_t first = 0) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 1'000'003 * (rank + 1) + static_cast<int>(first));
  return values;
}

inline Ints sum_of(const Ints& ranks, std::size_t count, std::size_t first = 0) {
  Ints sum(count);
  for (const int rank : ranks) {
    const Ints values = values_of(rank, count, first);
    for (std::size_t index = 0; index < count; ++index) sum[index] += values[index];
  }
  return sum;
}

// `members` are the ranks whose values the communicator's ranks contribute.
inline void check_all_reduce(HcclComm comm, aclrtStream stream, const Ints& members,
                             std::size_t count = 30'001) {
  std::uint32_t rank = 0;
  std::uint32_t size = 0;
  ok(HcclGetRankId(comm, &rank));
  ok(HcclGetRankSize(comm, &size));
  ASSERT_EQ(size, members.size());
  const DeviceInts data(values_of(members[rank], count));
  ok(HcclAllReduce(data, data, count, int32, HCCL_REDUCE_SUM, comm, stream));
  ok(aclrtSynchronizeStream(stream));
  EXPECT_TRUE(data.read() == sum_of(members, count));
}

inline HcclCommConfig config_named(const std::string& name = "") {
  HcclCommConfig config;
  HcclCommConfigInit(&config);
  name.copy(config.hcclCommName, sizeof config.hcclCommName);
  return config;
}

inline std::string name_of(HcclComm comm) {
  std::vector<char> name(COMM_NAME_MAX_LENGTH, 'x');
  ok(HcclGetCommName(comm, name.data()));
  return name.data();
}

// Ranks 0 and 2 of three, in the reverse order.
inline void check_sub_communicator(HcclComm parent, int rank, aclrtStream stream) {
  if (rank == 1) return;
  std::uint32_t members[] = {2, 0};
  HcclCommConfig config = config_named();
  HcclComm sub = nullptr;
  ok(HcclCreateSubCommConfig(&parent, 2, members, 7, rank == 0, &config, &sub));
  EXPECT_NE(name_of(sub), name_of(parent));
  check_all_reduce(sub, stream, {2, 0});
  ok(HcclCommDestroy(sub));
}

}  // namespace shoal::test
