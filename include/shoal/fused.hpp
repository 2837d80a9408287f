// The arguments of collectives that are fused with arithmetic. The calls are in call.hpp.
#pragma once

#include <cstddef>
#include <variant>

#include "shoal/export.hpp"
#include "shoal/moe.hpp"
#include "shoal/types.hpp"

namespace shoal {

/// One rank's product. The types of the two matrices choose its form:
///
///     both of one float type   left x right + bias + addend
///     only `right` is int8     left x ((right + antiquant_offset) * antiquant_scale)
///                                + bias + addend
///     both int8                (left x right + bias) * row_scale * column_scale + addend
///
/// The float types are float16, bfloat16 and float32. Floats are summed in float32, and int8
/// exactly. The result is rounded once, to the output's type. That is the type of `left`, or with
/// both int8 any float type. Matrices are row-major, with no gaps, and aligned to their elements.
/// What follows `right_is_transposed` may be empty, except that an int8 `right` alone needs its
/// scale. A scale or an offset may also be one value for all.
struct Matmul {
  Input left;   ///< `rows` x `inner`.
  Input right;  ///< `inner` x `columns`, or if transposed `columns` x `inner`.
  std::size_t rows = 0;
  std::size_t inner = 0;
  std::size_t columns = 0;
  bool right_is_transposed = false;
  /// For each column, of the type of `left`. With both int8, it is int32 or of any float type.
  Input bias{};
  /// float32, for each row of `left`. `all_gather_matmul` gathers it too, if all ranks give one.
  Input row_scale{};
  /// For each column: any float type, or a 64-bit integer with a float32's bits in its low half.
  Input column_scale{};
  Input antiquant_scale{};   ///< For each column, of any float type.
  Input antiquant_offset{};  ///< For each column, of any float type.
  /// Of the output's type and the shape of this rank's whole product, with all gathered rows.
  Input addend{};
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
