// The device's operators. Most run on the CPU's kernel, and a few that touch no data, or that
// depend on the device, have their own.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "host_call.hpp"
#include "memory.hpp"
#include "registration.hpp"

namespace shoal::pytorch::npu {
namespace {

using Key = c10::DispatchKey;

class HostKernel final : public c10::OperatorKernel {
 public:
  explicit HostKernel(const c10::FunctionSchema& schema) : arguments_(schema) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    call_on_host(op, arguments_, *stack);
  }

 private:
  ArgumentRoles arguments_;
};

// For operators that are defined later, or by other libraries.
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasKernelForDispatchKey(Key::CPU), op.operator_name(),
                              " does not run on Shoal's npu, since it has no kernel for the CPU.");
  call_on_host(op, ArgumentRoles(op.schema()), *stack);
}

// Within one device, as for a change of type, the host does it in one step and not in two.
void convert(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const ArgumentRoles arguments(op.schema());
  static const int device_position = op.schema().argumentIndexWithName("device").value_or(0);
  const c10::ArrayRef<c10::IValue> given = torch::jit::last(*stack, arguments.roles.size());
  const c10::IValue& target = given[device_position];
  if (target.isNone() || target.toDevice() == given.front().toTensor().device())
    return call_on_host(op, arguments, *stack);
  op.callBoxedForDispatchKey(Key::CompositeExplicitAutograd, *stack);
}

// A composite operator is written in terms of others, so it could run on the device. But on the
// host its tensors are converted only once, and it picks the CPU's algorithms.
bool runs_on_host(const c10::OperatorHandle& op) {
  if (op.hasKernelForDispatchKey(Key::CPU)) return true;
  if (!op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd) &&
      !op.hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional)) {
    return false;
  }
  // The others make views, draw from the default generator, or depend on their tensors' devices.
  const c10::FunctionSchema& schema = op.schema();
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  const auto is_device = [](const c10::Argument& each) { return each.name() == "device"; };
  const auto is_in_name = [&](const char* word) {
    return schema.name().find(word) != std::string::npos;
  };
  constexpr std::array words{"_foreach_", "_pack_padded", "_same_", "_unsafe_view", "unsafe_split",
                             "is_",       "lift",         "nested", "sparse"};
  return !op.hasTag(at::Tag::nondeterministic_seeded) && !op.hasTag(at::Tag::inplace_view) &&
         std::ranges::none_of(schema.returns(), is_view) &&
         std::ranges::none_of(schema.arguments(), is_device) &&
         std::ranges::none_of(words, is_in_name);
}

using OptionalType = std::optional<c10::ScalarType>;
using OptionalLayout = std::optional<c10::Layout>;
using OptionalDevice = std::optional<c10::Device>;
constexpr c10::DispatchKeySet npu_keys(Key::PrivateUse1);

c10::Device checked_target(OptionalDevice device, std::optional<bool> pins) {
  TORCH_CHECK(!pins.value_or(false), "Only dense CPU tensors can be pinned");
  return device_at(device ? device->index() : c10::DeviceIndex{-1});
}

at::Tensor empty(c10::IntArrayRef sizes, OptionalType type, OptionalLayout /*layout*/,
                 OptionalDevice device, std::optional<bool> pins,
                 std::optional<c10::MemoryFormat> format) {
  const c10::DeviceGuard guard(checked_target(device, pins));
  return at::detail::empty_generic(sizes, &device_allocator(), npu_keys,
                                   c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, OptionalType type,
                         OptionalLayout /*layout*/, OptionalDevice device,
                         std::optional<bool> pins) {
  const c10::DeviceGuard guard(checked_target(device, pins));
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), npu_keys,
                                           c10::dtype_or_default(type));
}

// The CPU's kernel takes no generator, and so would draw from the CPU's.
std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double chance,
                                           std::optional<bool> trains) {
  at::Tensor mask = at::empty_like(input, at::kBool);
  if (!trains.value_or(true)) return {input.clone(), mask.fill_(true)};
  mask.bernoulli_(1 - chance);
  return {input.mul(mask).mul_(chance == 1 ? 0 : 1 / (1 - chance)), mask};
}

// On an accelerator, transformers counts each expert's tokens with integers, which the CPU refuses.
at::Tensor histogram(const at::Tensor& input, std::int64_t bins, const at::Scalar& min,
                     const at::Scalar& max) {
  const at::Tensor values = input.is_floating_point() ? input : input.to(at::kDouble);
  at::Tensor counts = values.new_empty({0});
  return at::histc_out(counts, values, bins, min, max).to(input.scalar_type());
}

// With this answer, TransformerEncoder keeps its padded tensor and makes no nested one.
bool can_nest(const at::Tensor& /*padded*/, const at::Tensor& /*mask*/) { return false; }

// Collectives write past PyTorch's kernels, so memory is never shared until it is written.
at::Tensor lazy_clone(const at::Tensor& tensor) { return tensor.clone(); }

void record_stream(at::Tensor& /*tensor*/, c10::Stream /*stream*/) {}

// FSDP sets the `data` of a parameter on the CPU to an npu tensor.
bool can_share_metadata(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense = [](const at::Tensor& each) {
    return each.key_set().has(Key::Dense) && (each.is_cpu() || each.is_privateuseone());
  };
  return (is_dense(self) && is_dense(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

void register_operators() {
  torch::Library& library = new_library("aten", Key::PrivateUse1);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library.impl("view", TORCH_FN(at::native::view));
  library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  library.impl("unfold", TORCH_FN(at::native::unfold));
  library.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  library.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  library.impl("native_dropout", TORCH_FN(dropout));
  library.impl("_to_copy", torch::CppFunction::makeFromBoxedFunction<&convert>());
  library.impl("histc", TORCH_FN(histogram));
  library.impl("_nested_tensor_from_mask_left_aligned", TORCH_FN(can_nest));
  library.impl("_lazy_clone", TORCH_FN(lazy_clone));
  library.impl("record_stream", TORCH_FN(record_stream));
  for (torch::Library* each : {&library, &new_library("aten", Key::AutogradPrivateUse1)}) {
    each->impl("_has_compatible_shallow_copy_type", TORCH_FN(can_share_metadata));
  }
  // Attention then takes the CPU's fused kernel wherever the CPU would.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(
      at::native::_fused_sdp_choice_cpp);

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || op->hasKernelForDispatchKey(Key::PrivateUse1) || !runs_on_host(*op)) continue;
    library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                                  std::make_unique<HostKernel>(op->schema())));
  }
  new_library("_", Key::PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

}  // namespace shoal::pytorch::npu
