#include "fused/fused_op.hpp"

namespace shoal::detail {

FusedOp& FusedOpCache::of(const Call& call) {
  static constexpr std::array makers{make_add, make_add_rms_norm, make_gather_then_multiply,
                                     make_multiply_then_reduce};
  const std::size_t index = (call.fusion->kind == Fusion::Kind::matmul ? 2 : 0) +
                            (call.collective == Collective::all_gather ? 0 : 1);
  if (!fused_ops_.at(index)) fused_ops_.at(index) = makers.at(index)(setting_);
  return *fused_ops_.at(index);
}

}  // namespace shoal::detail
