// The kernels. Each thread takes 16 bytes through one job, so memory is their only limit: the
// operator is a branch that all threads take alike, and there is one kernel for each type.
// Their bits are those that kernels/kernels.hpp defines.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "cuda/table.hpp"

namespace shoal::detail::gpu {
namespace {

using Pack = uint4;

template <class To, class From>
__device__ __forceinline__ To cast_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// For a whole pack at an aligned address.
struct Aligned {
  // Loads that a thread has in flight at once.
  static constexpr int batch = 4;

  __device__ Pack load(const std::byte* from) const {
    return __ldcg(reinterpret_cast<const Pack*>(from + at));
  }
  __device__ void store(Pack pack, std::byte* to) const {
    __stcg(reinterpret_cast<Pack*>(to + at), pack);
  }

  std::uint64_t at;
};

template <class Word>
__device__ __forceinline__ void copy_words(const void* from, void* to, unsigned bytes) {
#pragma unroll
  for (unsigned i = 0; i < pack_bytes / sizeof(Word); ++i) {
    if (i * sizeof(Word) < bytes) static_cast<Word*>(to)[i] = static_cast<const Word*>(from)[i];
  }
}

// In the widest words that `address` and `bytes` allow.
__device__ __forceinline__ void copy_any(const void* from, void* to, const void* address,
                                         unsigned bytes) {
  const auto misfit = reinterpret_cast<std::uintptr_t>(address) | bytes;
  if (misfit % 16 == 0) return copy_words<Pack>(from, to, bytes);
  if (misfit % 4 == 0) return copy_words<std::uint32_t>(from, to, bytes);
  if (misfit % 2 == 0) return copy_words<std::uint16_t>(from, to, bytes);
  copy_words<std::uint8_t>(from, to, bytes);
}

__device__ __noinline__ Pack load_any(const std::byte* from, unsigned bytes) {
  Pack pack{};
  copy_any(from, &pack, from, bytes);
  return pack;
}

__device__ __noinline__ void store_any(Pack pack, std::byte* to, unsigned bytes) {
  copy_any(&pack, to, to, bytes);
}

// For tails, and for buffers at any address.
struct Unaligned {
  static constexpr int batch = 1;

  __device__ Pack load(const std::byte* from) const { return load_any(from + at, bytes); }
  __device__ void store(Pack pack, std::byte* to) const { store_any(pack, to + at, bytes); }

  std::uint64_t at;
  unsigned bytes;
};

// A format has `Bits` in memory, and a `Value` to work on.
template <class T>
struct Integer {
  using Bits = T;
  // At least as wide as a register, so that no step has to narrow it.
  using Value = std::conditional_t<sizeof(T) >= 4, T, std::int32_t>;

  static __device__ Value open(Bits bits) { return bits; }

  template <Reduce op>
  static __device__ Value combine(Value a, Value b) {
    using Unsigned = std::make_unsigned_t<Value>;
    if constexpr (op == Reduce::sum) return static_cast<Unsigned>(a) + static_cast<Unsigned>(b);
    if constexpr (op == Reduce::prod) return static_cast<Unsigned>(a) * static_cast<Unsigned>(b);
    if constexpr (op == Reduce::min) return b < a ? b : a;
    if constexpr (op == Reduce::max) return b > a ? b : a;
    if constexpr (op == Reduce::bit_and) return a & b;
    if constexpr (op == Reduce::bit_or) return a | b;
    if constexpr (op == Reduce::bit_xor) return a ^ b;
  }

  static __device__ __noinline__ Value divide(Value sum, int divisor) {
    const Value wrapped = static_cast<Bits>(sum);
    // For negative x, floor(x / d) is ~(~x / d).
    const Value flip = std::is_signed_v<T> ? wrapped >> (8 * sizeof(Value) - 1) : 0;
    return ((wrapped ^ flip) / static_cast<Value>(divisor)) ^ flip;
  }

  static __device__ Bits close(Value value) { return static_cast<Bits>(value); }
};

// Any byte but zero is true. A sum of at most `most_members` cannot wrap.
struct Bool : Integer<std::uint8_t> {
  static __device__ Value open(Bits bits) { return bits != 0; }
  static __device__ Bits close(Value value) { return value != 0; }
};

template <class Real>
struct Arithmetic {
  using Value = Real;

  template <Reduce op>
  static __device__ Real combine(Real a, Real b) {
    if constexpr (op == Reduce::prod) {
      return a * b;
    } else if constexpr (op == Reduce::min) {
      return isnan(b) || b < a || (b == a && signbit(b)) ? b : a;
    } else if constexpr (op == Reduce::max) {
      return isnan(b) || b > a || (b == a && !signbit(b)) ? b : a;
    } else {
      return a + b;
    }
  }

  static __device__ Real divide(Real sum, int divisor) { return sum / static_cast<Real>(divisor); }
};

// `Stored` converts to and from `Real`, rounding to nearest even.
template <class Stored, class Real, class Unsigned, Unsigned plain_nan>
struct Float : Arithmetic<Real> {
  using Bits = Unsigned;

  static __device__ Real open(Bits bits) { return static_cast<Real>(cast_bits<Stored>(bits)); }
  static __device__ Bits close(Real value) {
    return isnan(value) ? plain_nan : cast_bits<Bits>(static_cast<Stored>(value));
  }
};

using Half = Float<__half, float, std::uint16_t, 0x7e00>;
using BrainHalf = Float<__nv_bfloat16, float, std::uint16_t, 0x7fc0>;
using Single = Float<float, float, std::uint32_t, 0x7fc00000>;
using Double = Float<double, double, std::uint64_t, 0x7ff8000000000000>;

// The running reduction of one pack.
template <class Format>
class Total {
 public:
  __device__ explicit Total(Pack first) {
    const auto lanes = cast_bits<Lanes>(first);
#pragma unroll
    for (int i = 0; i < count; ++i) values_[i] = Format::open(lanes.bits[i]);
  }

  __device__ void add(Reduce op, Pack pack) {
    if (op == Reduce::sum || op == Reduce::avg) return add<Reduce::sum>(pack);
    if (op == Reduce::prod) return add<Reduce::prod>(pack);
    if (op == Reduce::min) return add<Reduce::min>(pack);
    if (op == Reduce::max) return add<Reduce::max>(pack);
    if constexpr (std::is_integral_v<typename Format::Value>) {
      if (op == Reduce::bit_and) return add<Reduce::bit_and>(pack);
      if (op == Reduce::bit_or) return add<Reduce::bit_or>(pack);
      add<Reduce::bit_xor>(pack);
    }
  }

  __device__ Pack close(Reduce op, int ranks) {
    if (op == Reduce::avg) {
#pragma unroll
      for (int i = 0; i < count; ++i) values_[i] = Format::divide(values_[i], ranks);
    }
    Lanes lanes;
#pragma unroll
    for (int i = 0; i < count; ++i) lanes.bits[i] = Format::close(values_[i]);
    return cast_bits<Pack>(lanes);
  }

 private:
  static constexpr int count = pack_bytes / sizeof(typename Format::Bits);
  struct Lanes {
    typename Format::Bits bits[count];
  };

  template <Reduce op>
  __device__ void add(Pack pack) {
    const auto lanes = cast_bits<Lanes>(pack);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      values_[i] = Format::template combine<op>(values_[i], Format::open(lanes.bits[i]));
    }
  }

  typename Format::Value values_[count];
};

template <class Format>
struct Reducer {
  template <class Access>
  static __device__ void run(const Table& table, const Job& job, Access access) {
    std::byte* const* sources = &table.pointers[job.first];
    Total<Format> total(access.load(sources[0]));
#pragma unroll 1
    for (int next = 1; next < job.sources; next += Access::batch) {
      Pack packs[Access::batch];
#pragma unroll
      for (int i = 0; i < Access::batch; ++i) {
        if (next + i < job.sources) packs[i] = access.load(sources[next + i]);
      }
#pragma unroll
      for (int i = 0; i < Access::batch; ++i) {
        if (next + i < job.sources) total.add(table.op, packs[i]);
      }
    }
    const Pack result = total.close(table.op, job.sources);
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
  const std::uint64_t at = (std::uint64_t{blockIdx.x} * block_threads + threadIdx.x) * pack_bytes;
  if (at >= job.bytes) return;
  const bool is_whole = job.bytes - at >= pack_bytes;
  if (job.aligned && is_whole) return Worker::run(table, job, Aligned{at});
  Worker::run(table, job, Unaligned{at, is_whole ? pack_bytes : unsigned(job.bytes - at)});
}

}  // namespace

#define SHOAL_KERNEL(name, ...)                                             \
  extern "C" __global__ __launch_bounds__(block_threads) void shoal_##name( \
      const __grid_constant__ Table table) {                                \
    work<__VA_ARGS__>(table);                                               \
  }

SHOAL_KERNEL(move, Mover)
SHOAL_KERNEL(reduce_int8, Reducer<Integer<std::int8_t>>)
SHOAL_KERNEL(reduce_int16, Reducer<Integer<std::int16_t>>)
SHOAL_KERNEL(reduce_int32, Reducer<Integer<std::int32_t>>)
SHOAL_KERNEL(reduce_int64, Reducer<Integer<std::int64_t>>)
SHOAL_KERNEL(reduce_uint8, Reducer<Integer<std::uint8_t>>)
SHOAL_KERNEL(reduce_uint16, Reducer<Integer<std::uint16_t>>)
SHOAL_KERNEL(reduce_uint32, Reducer<Integer<std::uint32_t>>)
SHOAL_KERNEL(reduce_uint64, Reducer<Integer<std::uint64_t>>)
SHOAL_KERNEL(reduce_float16, Reducer<Half>)
SHOAL_KERNEL(reduce_bfloat16, Reducer<BrainHalf>)
SHOAL_KERNEL(reduce_float32, Reducer<Single>)
SHOAL_KERNEL(reduce_float64, Reducer<Double>)
SHOAL_KERNEL(reduce_bool, Reducer<Bool>)

}  // namespace shoal::detail::gpu
