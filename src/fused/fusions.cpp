#include "fused/fusions.hpp"

#include <variant>

#include "fused/add.hpp"
#include "fused/matmul.hpp"

namespace shoal::detail {
namespace {

template <class Arguments>
bool holds(const Fusion& fusion) {
  return std::holds_alternative<Arguments>(fusion);
}

// Ranks compare positions in this table, so a new row goes at its end.
constexpr FusionTraits fusions[] = {
    {"all_gather_add", Collective::all_gather, holds<AddArguments>, "add", false, check_add,
     make_add},
    {"all_reduce_add_rms_norm", Collective::all_reduce, holds<AddRmsNormArguments>,
     "add and rms_norm", true, check_add_rms_norm, make_add_rms_norm},
    {"all_gather_matmul", Collective::all_gather, holds<MatmulArguments>, "matmul", true,
     check_matmul, make_gather_then_multiply},
    {"matmul_reduce_scatter", Collective::reduce_scatter, holds<MatmulArguments>, "matmul", true,
     check_matmul, make_multiply_then_reduce},
    {"matmul_all_reduce", Collective::all_reduce, holds<MatmulArguments>, "matmul", true,
     check_matmul, make_multiply_then_reduce},
    {"route", Collective::all_to_all_v, holds<RouteArguments>, "routing", false, nullptr, nullptr},
    {"dispatch", Collective::all_to_all_v, holds<DispatchArguments>, "sorting", false, nullptr,
     nullptr},
    {"combine", Collective::all_to_all_v, holds<CombineArguments>, "weighted sum", false, nullptr,
     nullptr},
};
static_assert(std::size(fusions) <= max_fusions);

}  // namespace

std::span<const FusionTraits> fusion_table() { return fusions; }

std::size_t find_fusion(const Call& call) {
  for (std::size_t index = 0; index < std::size(fusions) && call.op == Reduce::sum; ++index) {
    const FusionTraits& each = fusions[index];
    if (each.collective == call.collective && each.takes(*call.fusion)) return index;
  }
  fail(ErrorCode::invalid_argument, "{}: there is no such fusion of it, or with that operator.",
       to_string(call.collective));
}

FusedOp& FusedOpCache::of(const Call& call) {
  const std::size_t index = find_fusion(call);
  ops_.resize(std::size(fusions));
  if (!ops_[index]) ops_[index] = fusions[index].make(setting_);
  return *ops_[index];
}

}  // namespace shoal::detail
