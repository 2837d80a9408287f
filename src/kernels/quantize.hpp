// The loops that turn float32 into 8-bit codes with a scale, and back. Their bits depend on neither
// the instruction set nor the calling thread's floating-point mode.
#pragma once

#include <cstddef>

#include "shoal/types.hpp"

namespace shoal::detail {

// The loops of one format, for one instruction set.
struct QuantizeKernels {
  // Writes a row's codes and returns its scale, as `RowQuantization` defines them. A row of zeros
  // has a scale of 0. Unless `factors` is null, the row is `values * factors`.
  float (*row)(const float* values, const float* factors, std::byte* codes, std::size_t count);
};

// For the best instruction set that Highway allows at this moment. `format` is not `none`.
const QuantizeKernels& best_quantize_kernels(Quantization format);

}  // namespace shoal::detail
