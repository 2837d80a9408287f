// `torch.autocast("npu")`, with the lists of operators that PyTorch gives every accelerator.
#include <ATen/autocast_mode.h>

#include <span>

#include "memory.hpp"
#include "registration.hpp"

namespace shoal::pytorch::npu {
namespace {

using at::autocast::CastPolicy;

// Boxed, since PyTorch's own wrappers take a minute to compile.
class AutocastKernel final : public c10::OperatorKernel {
 public:
  explicit AutocastKernel(CastPolicy policy) : policy_(policy) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastPrivateUse1);
    const std::size_t count = op.schema().arguments().size();
    const std::span arguments = std::span(*stack).last(count);
    if (policy_ == CastPolicy::fp32_set_opt_dtype) {
      c10::IValue& type = arguments[op.schema().argumentIndexWithName("dtype").value_or(0)];
      if (type.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), device_type))
        type = at::kFloat;
    } else {
      const at::ScalarType type = type_for(arguments);
      for (c10::IValue& each : arguments) {
        if (each.isTensor()) {
          each = at::autocast::cached_cast(type, each.toTensor(), device_type);
        } else if (each.isTensorList()) {
          each =
              at::autocast::cached_cast(type, at::TensorList(each.toTensorVector()), device_type);
        }
      }
    }
    op.callBoxed(stack);
  }

 private:
  at::ScalarType type_for(std::span<const c10::IValue> arguments) const {
    if (policy_ == CastPolicy::fp32) return at::kFloat;
    at::ScalarType type = at::autocast::get_autocast_dtype(device_type);
    for (const c10::IValue& each : arguments) {
      if (policy_ == CastPolicy::promote && each.isTensor())
        type = at::autocast::prioritize(type, each.toTensor(), device_type);
    }
    return type;
  }

  CastPolicy policy_;
};

}  // namespace

void register_autocast() {
  torch::Library& library = new_library("aten", c10::DispatchKey::AutocastPrivateUse1);
  const auto add = [&](CastPolicy policy, std::initializer_list<const char*> names) {
    for (const char* name : names) {
      library.impl(
          name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutocastKernel>(policy)));
    }
  };
  // NOLINTBEGIN(bugprone-suspicious-missing-comma)
#define SHOAL_OPERATOR_NAME(name, ...) #name __VA_OPT__("." #__VA_ARGS__),
  add(CastPolicy::lower_precision_fp, {AT_FORALL_LOWER_PRECISION_FP(SHOAL_OPERATOR_NAME)});
  add(CastPolicy::fp32, {AT_FORALL_FP32(SHOAL_OPERATOR_NAME) "norm.Scalar", "norm.ScalarOpt_dim"});
  add(CastPolicy::fp32_set_opt_dtype, {AT_FORALL_FP32_SET_OPT_DTYPE(SHOAL_OPERATOR_NAME)});
  add(CastPolicy::promote, {AT_FORALL_PROMOTE(SHOAL_OPERATOR_NAME)});
#undef SHOAL_OPERATOR_NAME
  // NOLINTEND(bugprone-suspicious-missing-comma)
  new_library("_", c10::DispatchKey::AutocastPrivateUse1)
      .fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace shoal::pytorch::npu
