// The fused kernels. In place they are safe because one thread reads a position in all inputs
// before it writes that position in any output.
#pragma once

#include "cuda/driver/packs.cuh"

namespace shoal::detail::gpu::device_code {

template <class Format>
__device__ __forceinline__ Pack add(Pack a, Pack b) {
  Total<Format> total(a);
  total.add(Reduce::sum, b);
  return total.result();
}

// A part is read once, and added for every rank.
template <class Format>
__device__ void gather_add(const FusedKernelArgs& args) {
  const std::uint64_t at = thread_offset();
  if (at >= args.row_bytes) return;
  const std::uint64_t start = blockIdx.y * args.row_bytes;
  with_access(at, args.row_bytes, args.aligned, [&](auto access) {
    const Pack part = access.load(args.ranks[blockIdx.y].buffers[role::in]);
#pragma unroll 1
    for (int rank = 0; rank < args.rank_count; ++rank) {
      std::byte* const* own = args.ranks[rank].buffers;
      const Pack addend = access.load(own[role::operand] + start);
      if (own[role::intermediate] != nullptr) access.store(part, own[role::intermediate] + start);
      access.store(add<Format>(part, addend), own[role::out] + start);
    }
  });
}

// The work of one block on one row of every rank. Its later passes find the sums in the cache.
template <class Format>
class NormRow {
 public:
  // As on the CPU, the square of element i goes to accumulator i % accumulators.
  static constexpr int accumulators = 64;
  static constexpr int ranks_at_once = block_threads / accumulators;

  __device__ NormRow(const FusedKernelArgs& args, std::uint64_t row)
      : table_(args), start_(row * args.row_bytes), length_(args.row_bytes / sizeof(Bits)) {}

  __device__ void write_sums() const {
    for_thread_packs([&](auto access) {
      const Pack total = reduce<Format>(Reduce::sum, table_.rank_count, access,
                                        [&](int rank) { return of(rank, role::in); });
#pragma unroll 1
      for (int rank = 0; rank < table_.rank_count; ++rank) {
        access.store(add<Format>(total, access.load(of(rank, role::operand))), sums_of(rank));
      }
    });
  }

  __device__ float add_squares(int rank, int accumulator) const {
    const std::byte* sums = sums_of(rank);
    float total = 0;
#pragma unroll 8
    for (std::uint64_t i = accumulator; i < length_; i += accumulators) {
      const float value = Format::decode(element(sums, i));
      total += value * value;
    }
    return total;
  }

  // Sums the accumulators pairwise, in place, and returns the row's scale.
  __device__ float scale(int rank, float* squares) const {
    for (int half = accumulators / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) squares[i] += squares[i + half];
    }
    return 1.0F / sqrtf(squares[0] / static_cast<float>(length_) + table_.ranks[rank].epsilon);
  }

  __device__ void write_output(int rank, float scale) const {
    for_thread_packs([&](auto access) {
      auto sums = cast_bits<Elements<Format>>(access.load(sums_of(rank)));
      const auto weights =
          cast_bits<Elements<Format>>(access.load(table_.ranks[rank].buffers[role::per_column]));
#pragma unroll
      for (int i = 0; i < Elements<Format>::count; ++i) {
        sums.bits[i] =
            Format::encode(Format::decode(sums.bits[i]) * scale * Format::decode(weights.bits[i]));
      }
      access.store(cast_bits<Pack>(sums), of(rank, role::out));
    });
  }

 private:
  using Bits = typename Format::Bits;

  __device__ std::byte* of(int rank, int role) const {
    return table_.ranks[rank].buffers[role] + start_;
  }
  // If the rank did not ask for the sums, its output holds them until they are scaled.
  __device__ std::byte* sums_of(int rank) const {
    return of(rank, table_.ranks[rank].buffers[role::intermediate] != nullptr ? role::intermediate
                                                                              : role::out);
  }
  __device__ Bits element(const std::byte* row, std::uint64_t i) const {
    if (table_.aligned) return reinterpret_cast<const Bits*>(row)[i];
    Bits bits;
    memcpy(&bits, row + i * sizeof(Bits), sizeof(Bits));
    return bits;
  }
  template <class Work>
  __device__ void for_thread_packs(Work work) const {
    constexpr std::uint64_t stride = std::uint64_t{block_threads} * pack_bytes;
    for (std::uint64_t at = threadIdx.x * pack_bytes; at < table_.row_bytes; at += stride) {
      with_access(at, table_.row_bytes, table_.aligned, work);
    }
  }

  const FusedKernelArgs& table_;
  std::uint64_t start_;
  std::uint64_t length_;
};

template <class Format>
__device__ void normalize(const FusedKernelArgs& args) {
  constexpr int accumulators = NormRow<Format>::accumulators;
  __shared__ float squares[block_threads];
  __shared__ float scales[max_kernel_ranks];
  const int thread = threadIdx.x;

  for (std::uint64_t number = blockIdx.x; number < args.rows; number += gridDim.x) {
    const NormRow<Format> row(args, number);
    row.write_sums();
    // This barrier also protects the previous row's scales until all threads have used them.
    __syncthreads();
    for (int first = 0; first < args.rank_count; first += NormRow<Format>::ranks_at_once) {
      const int rank = first + thread / accumulators;
      const bool has_rank = rank < args.rank_count;
      if (has_rank) squares[thread] = row.add_squares(rank, thread % accumulators);
      __syncthreads();
      if (has_rank && thread % accumulators == 0) scales[rank] = row.scale(rank, &squares[thread]);
      __syncthreads();
    }
    for (int rank = 0; rank < args.rank_count; ++rank) row.write_output(rank, scales[rank]);
  }
}

}  // namespace shoal::detail::gpu::device_code
