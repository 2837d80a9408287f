#include "cuda/stand_in/kernels.hpp"

#include <pthread.h>

#include <cmath>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

// What the kernels use of CUDA C++.
#define __device__
#define __global__ inline
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static

namespace shoal::detail::gpu::device_code {

using std::isfinite;
using std::isnan;
using std::signbit;

struct alignas(16) uint4 {
  unsigned words[4];
};
struct Index {
  unsigned x;
  unsigned y;
};
thread_local Index gridDim;
thread_local Index blockIdx;
thread_local Index threadIdx;
thread_local pthread_barrier_t* block_barrier;

uint4 __ldcg(const uint4* from) { return *from; }
void __stcg(uint4* to, uint4 value) { *to = value; }
void __syncthreads() { pthread_barrier_wait(block_barrier); }

}  // namespace shoal::detail::gpu::device_code

#include "cuda/driver/kernels.cu"

namespace shoal::test {

using namespace detail::gpu;
using namespace detail::gpu::device_code;

Kernel find_kernel(std::string_view name) {
#define SHOAL_MATCH(kernel, Argument, body) \
  if (name == "shoal_" #kernel)             \
    return [](const void* args) { shoal_##kernel(*static_cast<const Argument*>(args)); };
  SHOAL_KERNELS(SHOAL_MATCH)
  return nullptr;
}

void run_kernel(Kernel kernel, LaunchGrid grid, const void* args, bool has_barriers) {
  const auto run_threads = [&](unsigned first, unsigned end) {
    gridDim = {grid.columns, grid.rows};
    for (unsigned block = 0; block < grid.columns * grid.rows; ++block) {
      blockIdx = {block % grid.columns, block / grid.columns};
      for (threadIdx.x = first; threadIdx.x < end; ++threadIdx.x) kernel(args);
    }
  };
  if (!has_barriers) return run_threads(0, block_threads);

  // All blocks have the same shared memory. The next one's first barrier keeps them apart.
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  pthread_barrier_t barrier;
  pthread_barrier_init(&barrier, nullptr, block_threads);
  std::vector<std::thread> threads;
  threads.reserve(block_threads);
  for (unsigned thread = 0; thread < block_threads; ++thread) {
    threads.emplace_back([&, thread] {
      block_barrier = &barrier;
      run_threads(thread, thread + 1);
    });
  }
  for (std::thread& thread : threads) thread.join();
  pthread_barrier_destroy(&barrier);
}

}  // namespace shoal::test
