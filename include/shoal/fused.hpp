// The arguments of collectives that are fused with arithmetic. The calls are in call.hpp.
#pragma once

#include <cstddef>
#include <variant>

#include "shoal/export.hpp"
#include "shoal/moe.hpp"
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

struct AddArguments {
  Input addend;
  Output gathered;  ///< May be empty.
};

struct AddRmsNormArguments {
  Input residual;
  Input weight;
  float epsilon = 0;
  Output sum;  ///< May be empty.
};

struct MatmulArguments {
  Matmul matmul;
  Output gathered;  ///< May be empty.
};

/// What a fused `Call` needs besides `Call::in`, which is this rank's contribution, and
/// `Call::out`, which is the final result. The methods of `Calls` fill it in.
using Fusion = std::variant<AddArguments, AddRmsNormArguments, MatmulArguments, RouteArguments,
                            DispatchArguments, CombineArguments>;

}  // namespace shoal
