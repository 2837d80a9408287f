// Translates PyTorch's element types and reduction operators to Shoal's.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "shoal/call.hpp"
#include "shoal/chip.hpp"
#include "shoal/types.hpp"

namespace shoal::pytorch {

// How Shoal sees a dtype. A complex number is a pair of floats, and an unknown type is bytes.
struct DtypeInfo {
  explicit DtypeInfo(at::ScalarType scalar);

  DataType type = DataType::uint8;
  std::size_t units;  // How many values of `type` make one element.
  bool is_opaque = false;
};

// Each rank's count of values in an uneven call.
using Counts = c10::SmallVector<std::size_t, 16>;

// The counts of parts that have `rows` slices along dimension 0 of a tensor like `tensor`.
Counts counts_of_rows(const at::Tensor& tensor, at::IntArrayRef rows);

// The dtype's name in Python, without "torch.".
std::string name_of(at::ScalarType scalar);

// torch_npu reduces these as int32, so every chip takes them. Reducing them as they are gives what
// narrowing that result would.
inline bool is_widened(Collective collective, at::ScalarType scalar) {
  return (collective == Collective::all_reduce || collective == Collective::reduce) &&
         (scalar == at::kByte || scalar == at::kBool);
}

using Combine = void (*)(at::Tensor& into, const at::Tensor& other);

struct ReduceSpec {
  // Refuses a type or an operator that cannot be reduced. `chip` may be null.
  ReduceSpec(const char* call, const c10d::ReduceOp& asked, at::ScalarType scalar,
             const Chip* chip);
  // Returns what reduces one rank's own tensors. An average or a factor has no one meaning there.
  Combine local_form(const char* call) const;

  Reduce op = Reduce::sum;
  std::optional<double> factor;  // PREMUL_SUM multiplies the input by this.
};

}  // namespace shoal::pytorch
