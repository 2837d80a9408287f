#include "fused/hook.hpp"

namespace shoal::detail {

Hook& Hooks::of(const Call& call) {
  static constexpr std::array makers{make_add, make_add_rms_norm, make_gather_then_multiply,
                                     make_multiply_then_reduce};
  const std::size_t index = (call.fusion->kind == Fusion::Kind::matmul ? 2 : 0) +
                            (call.collective == Collective::all_gather ? 0 : 1);
  if (!hooks_.at(index)) hooks_.at(index) = makers.at(index)(setting_);
  return *hooks_.at(index);
}

}  // namespace shoal::detail
