// What a thread does to a pack of 16 bytes: loads, stores, and arithmetic that gives the same bits
// as the CPU's in kernels/kernels.hpp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "cuda/kernel_args.hpp"

namespace shoal::detail::gpu::device_code {

using Pack = uint4;

template <class To, class From>
__device__ __forceinline__ To cast_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Accesses a whole pack at an aligned address.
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

// Copies in the widest words that `address` and `bytes` allow.
__device__ __forceinline__ void copy_any(const void* from, void* to, const void* address,
                                         unsigned bytes) {
  const auto low_bits = reinterpret_cast<std::uintptr_t>(address) | bytes;
  if (low_bits % 16 == 0) return copy_words<Pack>(from, to, bytes);
  if (low_bits % 4 == 0) return copy_words<std::uint32_t>(from, to, bytes);
  if (low_bits % 2 == 0) return copy_words<std::uint16_t>(from, to, bytes);
  copy_words<std::uint8_t>(from, to, bytes);
}

inline __device__ __noinline__ Pack load_any(const std::byte* from, unsigned bytes) {
  Pack pack{};
  copy_any(from, &pack, from, bytes);
  return pack;
}

inline __device__ __noinline__ void store_any(Pack pack, std::byte* to, unsigned bytes) {
  copy_any(&pack, to, to, bytes);
}

// Accesses a partial pack, or one at any address.
struct Unaligned {
  static constexpr int batch = 1;

  __device__ Pack load(const std::byte* from) const { return load_any(from + at, bytes); }
  __device__ void store(Pack pack, std::byte* to) const { store_any(pack, to + at, bytes); }

  std::uint64_t at;
  unsigned bytes;
};

// Calls `work` with the accessor for the pack at offset `at` of a buffer of `bytes`.
template <class Work>
__device__ __forceinline__ void with_access(std::uint64_t at, std::uint64_t bytes, bool aligned,
                                            Work work) {
  const bool is_whole = bytes - at >= pack_bytes;
  if (aligned && is_whole) return work(Aligned{at});
  work(Unaligned{at, is_whole ? pack_bytes : unsigned(bytes - at)});
}

// The byte offset of this thread's pack, in a row of blocks that has a thread for each pack.
__device__ __forceinline__ std::uint64_t thread_offset() {
  return (std::uint64_t{blockIdx.x} * block_threads + threadIdx.x) * pack_bytes;
}

// A format stores `Bits` in memory, and decodes them to a `Value` for arithmetic.
template <class T>
struct Integer {
  using Bits = T;
  // At least as wide as a register, so that no step has to narrow it.
  using Value = std::conditional_t<sizeof(T) >= 4, T, std::int32_t>;

  static __device__ Value decode(Bits bits) { return bits; }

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

  // Wide enough for the sum of `max_kernel_ranks`.
  using Sum = std::conditional_t<sizeof(T) <= 2, std::int32_t,
                                 std::conditional_t<sizeof(T) == 4, std::int64_t, __int128>>;

  static __device__ Sum term(Value value) { return value; }
  static __device__ __noinline__ Value divide(Sum sum, int divisor) {
    // For negative x, floor(x / d) is ~(~x / d).
    const Sum flip = sum >> (8 * sizeof(Sum) - 1);
    return static_cast<Value>(((sum ^ flip) / divisor) ^ flip);
  }

  static __device__ Bits encode(Value value) { return static_cast<Bits>(value); }
};

// Any byte but zero is true. A sum of at most `max_kernel_ranks` cannot wrap.
struct Bool : Integer<std::uint8_t> {
  static __device__ Value decode(Bits bits) { return bits != 0; }
  static __device__ Bits encode(Value value) { return value != 0; }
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

  // `scaled` is used if `plain` overflows.
  struct Sum {
    __device__ void operator+=(Sum other) {
      plain += other.plain;
      scaled += other.scaled;
    }

    Real plain;
    Real scaled;
  };
  static constexpr Real scale = 0x1p-16;

  static __device__ Sum term(Real value) { return {value, value * scale}; }
  static __device__ Real divide(Sum sum, int divisor) {
    const bool finite = isfinite(sum.plain);
    return (finite ? sum.plain : sum.scaled) / (static_cast<Real>(divisor) * (finite ? 1 : scale));
  }
};

// `Stored` converts to and from `Real`, rounding to nearest even.
template <class Stored, class Real, class Unsigned, Unsigned plain_nan>
struct Float : Arithmetic<Real> {
  using Bits = Unsigned;

  static __device__ Real decode(Bits bits) { return static_cast<Real>(cast_bits<Stored>(bits)); }
  static __device__ Bits encode(Real value) {
    return isnan(value) ? plain_nan : cast_bits<Bits>(static_cast<Stored>(value));
  }
};

using Float16Format = Float<__half, float, std::uint16_t, 0x7e00>;
using BFloat16Format = Float<__nv_bfloat16, float, std::uint16_t, 0x7fc0>;
using Float32Format = Float<float, float, std::uint32_t, 0x7fc00000>;
using Float64Format = Float<double, double, std::uint64_t, 0x7ff8000000000000>;

template <class Format>
struct Elements {
  static constexpr int count = pack_bytes / sizeof(typename Format::Bits);
  typename Format::Bits bits[count];
};

// The running reduction of one pack, by any operator but `avg`.
template <class Format>
class Total {
 public:
  __device__ explicit Total(Pack first) {
    const auto elements = cast_bits<Elements<Format>>(first);
#pragma unroll
    for (int i = 0; i < count; ++i) values_[i] = Format::decode(elements.bits[i]);
  }

  __device__ void add(Reduce op, Pack pack) {
    if (op == Reduce::sum) return add<Reduce::sum>(pack);
    if (op == Reduce::prod) return add<Reduce::prod>(pack);
    if (op == Reduce::min) return add<Reduce::min>(pack);
    if (op == Reduce::max) return add<Reduce::max>(pack);
    if constexpr (std::is_integral_v<typename Format::Value>) {
      if (op == Reduce::bit_and) return add<Reduce::bit_and>(pack);
      if (op == Reduce::bit_or) return add<Reduce::bit_or>(pack);
      add<Reduce::bit_xor>(pack);
    }
  }

  __device__ Pack result() const {
    Elements<Format> elements;
#pragma unroll
    for (int i = 0; i < count; ++i) elements.bits[i] = Format::encode(values_[i]);
    return cast_bits<Pack>(elements);
  }

 private:
  static constexpr int count = Elements<Format>::count;

  template <Reduce op>
  __device__ void add(Pack pack) {
    const auto elements = cast_bits<Elements<Format>>(pack);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      values_[i] = Format::template combine<op>(values_[i], Format::decode(elements.bits[i]));
    }
  }

  typename Format::Value values_[count];
};

// The running average of one pack, whose sum must not overflow.
template <class Format>
class Average {
 public:
  __device__ explicit Average(Pack first) {
    const auto elements = cast_bits<Elements<Format>>(first);
#pragma unroll
    for (int i = 0; i < count; ++i) sums_[i] = Format::term(Format::decode(elements.bits[i]));
  }

  __device__ void add(Pack pack) {
    const auto elements = cast_bits<Elements<Format>>(pack);
#pragma unroll
    for (int i = 0; i < count; ++i) sums_[i] += Format::term(Format::decode(elements.bits[i]));
  }

  __device__ Pack result(int ranks) const {
    Elements<Format> elements;
#pragma unroll
    for (int i = 0; i < count; ++i)
      elements.bits[i] = Format::encode(Format::divide(sums_[i], ranks));
    return cast_bits<Pack>(elements);
  }

 private:
  static constexpr int count = Elements<Format>::count;

  typename Format::Sum sums_[count];
};

// Gives `add` the packs of all sources but the first, in order.
template <class Access, class Source, class Add>
__device__ __forceinline__ void add_rest(int count, Access access, Source source, Add add) {
#pragma unroll 1
  for (int next = 1; next < count; next += Access::batch) {
    Pack packs[Access::batch];
#pragma unroll
    for (int i = 0; i < Access::batch; ++i) {
      if (next + i < count) packs[i] = access.load(source(next + i));
    }
#pragma unroll
    for (int i = 0; i < Access::batch; ++i) {
      if (next + i < count) add(packs[i]);
    }
  }
}

// Reduces one pack of each of `count` buffers, which `source(i)` gives.
template <class Format, class Access, class Source>
__device__ __forceinline__ Pack reduce(Reduce op, int count, Access access, Source source) {
  const Pack first = access.load(source(0));
  if (op == Reduce::avg) {
    Average<Format> average(first);
    add_rest(count, access, source, [&](Pack pack) { average.add(pack); });
    return average.result(count);
  }
  Total<Format> total(first);
  add_rest(count, access, source, [&](Pack pack) { total.add(op, pack); });
  return total.result();
}

}  // namespace shoal::detail::gpu::device_code
