// Times an HCCL all-reduce and a stream's synchronisation, beside the blocking C++ call on the same
// buffers. `hccl_cost ROUNDS` runs on the ranks of a launcher, and `hccl_cost ROUNDS threads` on
// two threads. Rank 0 prints a line for each sample: the bytes, and the two times in seconds.
#include <hccl/hccl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <shoal/shoal.hpp>
#include <span>
#include <thread>

#include "../harness/worker.hpp"

namespace {

constexpr std::array<std::size_t, 4> sizes = {64, 4 << 10, 64 << 10, 1 << 20};

void check(int code) {
  if (code != 0) throw std::runtime_error(aclGetRecentErrMsg());
}

// The slowest rank's mean time.
template <class Action>
double seconds_for(const shoal::Communicator& world, std::span<float> out, const Action& action) {
  const auto calls = static_cast<int>(20'000'000 / (out.size_bytes() + 2000));
  // As many again beforehand, or whichever goes second finds the caches warmer.
  for (int call = 0; call < calls; ++call) action();
  std::fill(out.begin(), out.end(), 0.0F);
  world.barrier();
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < calls; ++call) action();
  std::array time{std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()};
  const auto sum = static_cast<float>(world.size() * (world.size() + 1)) / 2;
  if (std::count(out.begin(), out.end(), sum) != std::ssize(out)) throw std::runtime_error("wrong");
  world.all_reduce(time, time, shoal::Reduce::max);
  return time[0] / calls;
}

void measure(const shoal::Communicator& world, int rounds) {
  HcclRootInfo root{};
  HcclComm comm = nullptr;
  aclrtStream stream = nullptr;
  std::array<void*, 2> buffers{};
  check(aclrtSetDevice(world.rank()));
  check(aclrtCreateStream(&stream));
  if (world.rank() == 0) check(HcclGetRootInfo(&root));
  world.broadcast(root.internal, 0);
  check(HcclCommInitRootInfo(world.size(), &root, world.rank(), &comm));
  for (void*& each : buffers) check(aclrtMalloc(&each, sizes.back(), ACL_MEM_MALLOC_HUGE_FIRST));

  for (int round = 0; round < rounds; ++round) {
    for (const std::size_t bytes : sizes) {
      const std::span in(static_cast<float*>(buffers[0]), bytes / sizeof(float));
      const std::span out(static_cast<float*>(buffers[1]), in.size());
      std::fill(in.begin(), in.end(), static_cast<float>(world.rank() + 1));
      const double blocking = seconds_for(world, out, [&] { world.all_reduce(in, out); });
      const double hccl = seconds_for(world, out, [&] {
        check(HcclAllReduce(in.data(), out.data(), in.size(), HCCL_DATA_TYPE_FP32, HCCL_REDUCE_SUM,
                            comm, stream));
        check(aclrtSynchronizeStream(stream));
      });
      if (world.rank() == 0) std::printf("%zu %g %g\n", bytes, blocking, hccl);
    }
  }
  check(HcclCommDestroy(comm));
}

}  // namespace

int main(int argc, char** argv) {
  const int rounds = argc > 1 ? std::stoi(argv[1]) : 15;
  if (argc <= 2) return measure(shoal::init(), rounds), 0;
  std::vector<std::jthread> threads;
  for (const shoal::Communicator& world : shoal::init_all(2)) {
    threads.emplace_back([=] {
      harness::pin_to_core(world.rank());
      measure(world, rounds);
    });
  }
}
