// The kernels. Each thread takes 16 bytes through one job, so memory is their only limit: the
// operator is a branch that all threads take alike, and there is one kernel for each type.
#include "cuda/driver/fused.cuh"
#include "cuda/driver/packs.cuh"

namespace shoal::detail::gpu::device_code {

template <class Format>
struct Reducer {
  template <class Access>
  static __device__ void run(const Table& table, const Job& job, Access access) {
    std::byte* const* sources = &table.pointers[job.first];
    const Pack result =
        reduce<Format>(table.op, job.sources, access, [&](int i) { return sources[i]; });
#pragma unroll 1
    for (int i = 0; i < job.destinations; ++i) access.store(result, sources[job.sources + i]);
  }
};

struct Mover {
  template <class Access>
  static __device__ void run(const Table& table, const Job& job, Access access) {
    std::byte* const* pointers = &table.pointers[job.first];
    const Pack pack = access.load(pointers[0]);
    if (job.kind == Job::Kind::exchange) {
      access.store(access.load(pointers[1]), pointers[3]);
      access.store(pack, pointers[2]);
      return;
    }
#pragma unroll 1
    for (int i = 1; i <= job.destinations; ++i) access.store(pack, pointers[i]);
  }
};

template <class Worker>
__device__ void work(const Table& table) {
  const Job& job = table.jobs[blockIdx.y];
  const std::uint64_t at = own_place();
  if (at >= job.bytes) return;
  with_access(at, job.bytes, job.aligned, [&](auto access) { Worker::run(table, job, access); });
}

// Each calls F(name, argument's type, body).
// NOLINTBEGIN(bugprone-macro-parentheses): they are types
#define SHOAL_KERNELS_OF(F, type, Format)        \
  F(reduce_##type, Table, work<Reducer<Format>>) \
  F(gather_add_##type, FusedTable, gather_add<Format>)
// NOLINTEND(bugprone-macro-parentheses)
// clang-format off
#define SHOAL_KERNELS(F)                                 \
  F(move, Table, work<Mover>)                            \
  SHOAL_KERNELS_OF(F, int8, Integer<std::int8_t>)        \
  SHOAL_KERNELS_OF(F, int16, Integer<std::int16_t>)      \
  SHOAL_KERNELS_OF(F, int32, Integer<std::int32_t>)      \
  SHOAL_KERNELS_OF(F, int64, Integer<std::int64_t>)      \
  SHOAL_KERNELS_OF(F, uint8, Integer<std::uint8_t>)      \
  SHOAL_KERNELS_OF(F, uint16, Integer<std::uint16_t>)    \
  SHOAL_KERNELS_OF(F, uint32, Integer<std::uint32_t>)    \
  SHOAL_KERNELS_OF(F, uint64, Integer<std::uint64_t>)    \
  SHOAL_KERNELS_OF(F, float16, Half)                     \
  SHOAL_KERNELS_OF(F, bfloat16, BrainHalf)               \
  SHOAL_KERNELS_OF(F, float32, Single)                   \
  SHOAL_KERNELS_OF(F, float64, Double)                   \
  SHOAL_KERNELS_OF(F, bool, Bool)                        \
  F(normalize_float16, FusedTable, normalize<Half>)      \
  F(normalize_bfloat16, FusedTable, normalize<BrainHalf>)\
  F(normalize_float32, FusedTable, normalize<Single>)
// clang-format on

// No kernel writes the word while this one runs, so all its threads decide alike.
__device__ __forceinline__ bool is_cancelled(Cancellation cancellation) {
  return cancellation.word != nullptr && *cancellation.word == cancellation.value;
}

#define SHOAL_DEFINE_KERNEL(name, Argument, body)                           \
  extern "C" __global__ __launch_bounds__(block_threads) void shoal_##name( \
      const __grid_constant__ Argument table) {                             \
    if (!is_cancelled(table.cancellation)) body(table);                     \
  }
SHOAL_KERNELS(SHOAL_DEFINE_KERNEL)

}  // namespace shoal::detail::gpu::device_code
