// The arguments of collectives that are fused with arithmetic. The calls are in call.hpp.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shoal/export.hpp"
#include "shoal/types.hpp"

namespace shoal {

/// One rank's product `left x right + bias`, of float16, bfloat16 or float32. It is summed in
/// float32 and rounded once. Matrices are row-major, with no gaps, and aligned to their elements.
struct Matmul {
  Input left;   ///< `rows` x `inner`.
  Input right;  ///< `inner` x `columns`, or if transposed `columns` x `inner`.
  std::size_t rows = 0;
  std::size_t inner = 0;
  std::size_t columns = 0;
  bool right_is_transposed = false;
  Input bias{};  ///< Empty, or one value for each column.
};

/// Whether oneDNN can be loaded. Without it, the calls that take a `Matmul` throw `unsupported`.
/// Any thread may ask.
SHOAL_API bool has_matmul();

/// What a fused `Call` does besides its collective. `Call::in` is this rank's contribution, and
/// `Call::out` the final result. The methods of `Calls` fill it in.
struct Fusion {
  enum class Kind : std::uint8_t { add = 1, matmul, add_rms_norm };

  Kind kind = Kind::add;
  Input operand{};        ///< The addend, the right matrix or the residual.
  Input per_column{};     ///< The bias or the weight.
  Output intermediate{};  ///< Empty, or for what was gathered, or for the sum before its norm.
  std::size_t rows = 0;   ///< These four are the `Matmul`'s.
  std::size_t inner = 0;
  std::size_t columns = 0;
  bool right_is_transposed = false;
  float epsilon = 0;
};

}  // namespace shoal
