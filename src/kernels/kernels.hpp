// The loops that touch user data. Pointers need no alignment, not even their element's. No result
// depends on the calling thread's floating-point mode, which is left as it was.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shoal/types.hpp"

namespace shoal::detail {

enum class Stores : bool {
  cached,
  // Non-temporal, for large outputs. Other cores see them in order only after `finish_streaming`.
  streamed,
};

// From this length, a loop goes through its buffers in three interleaved runs.
inline constexpr std::size_t min_interleaved_bytes = 12 << 10;

// A copy into the next send's buffer, as long as the reduction and made in the same loop, so that
// the two wait for memory together. `to` may be a source, which is then overwritten as it is read.
// `from` may be the destination, which gives the result. Nothing else overlaps them.
struct RecvSend {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;  // Null for none.
};

struct Reduction {
  const std::byte* const* sources;
  int source_count;        // At least 1.
  std::byte* destination;  // May be one of the sources, but overlaps none in any other way.
  std::size_t bytes;
  // For `Reduce::avg`, what the sum is divided by.
  int divisor;
  Stores stores;
  RecvSend recv_send{};
  std::byte* keep = nullptr;  // Unless null, gets a copy of the first source. It overlaps nothing.
};

// Combines the sources from first to last; 16-bit floats in float32, rounded once to nearest even.
// The sum behind an average does not overflow.
// Every NaN comes out as the type's positive quiet NaN with no payload, and every bool as 0 or 1.
// The bits depend on neither the instruction set, the length, the alignment nor `stores`.
using ReduceKernel = void (*)(const Reduction&);
using CopyKernel = void (*)(const std::byte* from, std::byte* to, std::size_t bytes, Stores stores);

// One step of a reduction that takes several, for a type and operator with a `partial_width`.
struct PartialReduction {
  const std::byte* const* sources;
  const std::uint8_t* is_partial;  // By source; the others hold elements. Null for none.
  int source_count;
  std::byte* destination;  // May start where a source does that is no narrower.
  std::size_t bytes;       // Of the elements.
  int ranks;               // Of the whole reduction.
  bool completes;          // It writes elements, and otherwise a partial result.
};
using PartialKernel = void (*)(const PartialReduction&);

// Between float32 and a type that is no wider. The `float` pointers are aligned to their elements.
struct RowKernels {
  void (*widen)(const std::byte* from, float* to, std::size_t count);
  void (*narrow)(const float* from, std::byte* to, std::size_t count);
};

// The kernels of one instruction set.
struct Kernels {
  // Null where `can_reduce` is false.
  ReduceKernel reduce[data_type_count][reduce_count];
  // The same, without the look at the thread's floating-point mode, which must be the default.
  ReduceKernel reduce_in_default_mode[data_type_count][reduce_count];
  // Null also where `partial_width` is 0.
  PartialKernel reduce_partials[data_type_count][reduce_count];
  CopyKernel copy;
  ReduceKernel recv_copy_send;  // From the one source.
  RowKernels rows[data_type_count];
  // `row / sqrt(mean(row^2) + epsilon) * weight` in place, with the same bits on any processor.
  void (*rms_norm)(float* row, const float* weight, std::size_t count, float epsilon);
  void (*finish_streaming)();

  // An output of this size would leave the cache before anybody read it. A rank sets it in its
  // copy.
  std::size_t streamed_bytes = SIZE_MAX;
  Stores stores_for(std::size_t output_bytes) const {
    return output_bytes >= streamed_bytes ? Stores::streamed : Stores::cached;
  }
};

// For the best instruction set that Highway allows at this moment. Keep the reference.
const Kernels& best_kernels();

}  // namespace shoal::detail
