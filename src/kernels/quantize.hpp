// The loops that turn float32 into 8-bit codes with a scale, and back. Their bits depend on neither
// the instruction set nor the calling thread's floating-point mode.
#pragma once

#include <cstddef>

#include "shoal/types.hpp"

namespace shoal::detail {

// A block is a float32 scale, and then the codes of this many values, or of the rest. If it has a
// NaN or an infinity, its scale is negated, and the outermost codes stand for those.
inline constexpr std::size_t block_values = 128;

constexpr std::size_t encoded_bytes(std::size_t count) {
  return count + (count + block_values - 1) / block_values * sizeof(float);
}

// The loops of one format, for one instruction set. A subnormal scale is rounded up, so that it
// neither vanishes nor clips the largest value.
struct QuantizeKernels {
  // Writes a row's codes and returns its scale, as `RowQuantization` defines them. A row of zeros
  // has a scale of 0. Unless `factors` is null, the row is `values * factors`.
  float (*row)(const float* values, const float* factors, std::byte* codes, std::size_t count);

  // Between `count` values of float32 and their blocks. No pointer needs alignment. A finite value
  // stays finite, and a NaN comes back as the positive quiet one.
  void (*encode)(const std::byte* values, std::byte* blocks, std::size_t count);
  void (*decode)(const std::byte* blocks, std::byte* values, std::size_t count);
  // Adds to `sums` what `decode` would write.
  void (*accumulate)(const std::byte* blocks, std::byte* sums, std::size_t count);
};

// For the best instruction set that Highway allows at this moment. `format` is not `none`.
const QuantizeKernels& best_quantize_kernels(Quantization format);

}  // namespace shoal::detail
