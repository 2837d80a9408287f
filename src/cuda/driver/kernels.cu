// The kernels. Each thread takes 16 bytes through one work item, so only memory bandwidth limits
// them. There is one kernel for each type; the operator is a branch that all threads take alike.
#include "cuda/driver/fused.cuh"
#include "cuda/driver/packs.cuh"

namespace shoal::detail::gpu::device_code {

template <class Format>
struct Reducer {
  template <class Access>
  static __device__ void run(const KernelArgs& args, const WorkItem& item, Access access) {
    std::byte* const* sources = &args.pointers[item.first];
    const Pack result =
        reduce<Format>(args.op, item.sources, access, [&](int i) { return sources[i]; });
#pragma unroll 1
    for (int i = 0; i < item.destinations; ++i) access.store(result, sources[item.sources + i]);
  }
};

struct Mover {
  template <class Access>
  static __device__ void run(const KernelArgs& args, const WorkItem& item, Access access) {
    std::byte* const* pointers = &args.pointers[item.first];
    const Pack pack = access.load(pointers[0]);
    if (item.kind == WorkItem::Kind::swap) {
      access.store(access.load(pointers[1]), pointers[3]);
      access.store(pack, pointers[2]);
      return;
    }
#pragma unroll 1
    for (int i = 1; i <= item.destinations; ++i) access.store(pack, pointers[i]);
  }
};

template <class Worker>
__device__ void work(const KernelArgs& args) {
  const WorkItem& item = args.items[blockIdx.y];
  const std::uint64_t at = thread_offset();
  if (at >= item.bytes) return;
  with_access(at, item.bytes, item.aligned, [&](auto access) { Worker::run(args, item, access); });
}

// Each calls F(name, argument's type, body).
// NOLINTBEGIN(bugprone-macro-parentheses): they are types
#define SHOAL_KERNELS_OF(F, type, Format)             \
  F(reduce_##type, KernelArgs, work<Reducer<Format>>) \
  F(gather_add_##type, FusedKernelArgs, gather_add<Format>)
// NOLINTEND(bugprone-macro-parentheses)
// clang-format off
#define SHOAL_KERNELS(F)                                 \
  F(move, KernelArgs, work<Mover>)                            \
  SHOAL_KERNELS_OF(F, int8, Integer<std::int8_t>)        \
  SHOAL_KERNELS_OF(F, int16, Integer<std::int16_t>)      \
  SHOAL_KERNELS_OF(F, int32, Integer<std::int32_t>)      \
  SHOAL_KERNELS_OF(F, int64, Integer<std::int64_t>)      \
  SHOAL_KERNELS_OF(F, uint8, Integer<std::uint8_t>)      \
  SHOAL_KERNELS_OF(F, uint16, Integer<std::uint16_t>)    \
  SHOAL_KERNELS_OF(F, uint32, Integer<std::uint32_t>)    \
  SHOAL_KERNELS_OF(F, uint64, Integer<std::uint64_t>)    \
  SHOAL_KERNELS_OF(F, float16, Float16Format)                     \
  SHOAL_KERNELS_OF(F, bfloat16, BFloat16Format)               \
  SHOAL_KERNELS_OF(F, float32, Float32Format)                   \
  SHOAL_KERNELS_OF(F, float64, Float64Format)                   \
  SHOAL_KERNELS_OF(F, bool, Bool)                        \
  F(normalize_float16, FusedKernelArgs, normalize<Float16Format>)      \
  F(normalize_bfloat16, FusedKernelArgs, normalize<BFloat16Format>)\
  F(normalize_float32, FusedKernelArgs, normalize<Float32Format>)
// clang-format on

// No kernel writes the word while this one runs, so all its threads decide alike.
__device__ __forceinline__ bool is_cancelled(Cancellation cancellation) {
  return cancellation.word != nullptr && *cancellation.word == cancellation.value;
}

#define SHOAL_DEFINE_KERNEL(name, Argument, body)                           \
  extern "C" __global__ __launch_bounds__(block_threads) void shoal_##name( \
      const __grid_constant__ Argument args) {                              \
    if (!is_cancelled(args.cancellation)) body(args);                       \
  }
SHOAL_KERNELS(SHOAL_DEFINE_KERNEL)

}  // namespace shoal::detail::gpu::device_code
