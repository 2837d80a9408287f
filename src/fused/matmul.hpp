// The fusions with a matrix product. The engine computes a tile whenever the transfer has to wait.
#pragma once

#include "fused/fusions.hpp"

namespace shoal::detail {

// The elements that an all-gather moves for each row. An int8 row is followed by its scale, if any.
inline std::size_t gathered_row_length(const Matmul& matmul) {
  return matmul.inner + (matmul.row_scale.count != 0 ? sizeof(float) : 0);
}

InnerCollective check_matmul(const ArgumentChecker& check, const Call& call, std::size_t rank,
                             std::size_t size);
std::unique_ptr<FusedOp> make_gather_then_multiply(const FusedOp::Setting& setting);
std::unique_ptr<FusedOp> make_multiply_then_reduce(const FusedOp::Setting& setting);

}  // namespace shoal::detail
