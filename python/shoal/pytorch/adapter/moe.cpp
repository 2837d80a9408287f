#include "moe.hpp"

#include <ATen/EmptyTensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <tuple>

#include "backend.hpp"
#include "npu/memory.hpp"
#include "result_memory.hpp"

namespace shoal::pytorch {
namespace moe {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
// The members of `Experts`.
using Placement = std::tuple<std::size_t, int, int>;
// A routing, and the rows of each local expert.
using Routed = std::pair<Routing, Tensor>;
// The rows, and their scales if they are quantised.
using Dispatched = std::pair<Tensor, OptionalTensor>;

// Whether Shoal can use the tensor's own memory.
bool is_usable(const Tensor& tensor) {
  return is_host_memory(tensor) && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.key_set().has_any(c10::python_ks) && !tensor._is_zerotensor() && is_plain(tensor);
}

// Makes one blocking call on host memory.
class BlockingCall : public Calls<BlockingCall> {
 public:
  // `title` is "shoal:" and the call's name. A call pairs only with those of the same `tag`.
  BlockingCall(Backend& backend, const char* title, int tag)
      : backend_(backend),
        title_(title),
        tag_(tag),
        buffers_(title + std::strlen("shoal:"), StartMode::blocking) {}

  // The tensor's values as `scalar`.
  Input read(const Tensor& tensor, at::ScalarType scalar) {
    // A copy also brings a device's tensor to the host, and asks a subclass for its values.
    const Tensor& source =
        is_usable(tensor) && tensor.scalar_type() == scalar
            ? tensor
            : copies_.emplace_back(empty_on_reused_pages(tensor.sizes(), scalar).copy_(tensor));
    buffers_.set_host_device(source.device());
    return with_torch_errors([&] { return buffers_.read(source); });
  }
  Input read(const Tensor& tensor) { return read(tensor, tensor.scalar_type()); }
  Input read(const OptionalTensor& tensor, at::ScalarType scalar) {
    return tensor ? read(*tensor, scalar) : Input();
  }
  Output write(const Tensor& tensor) {
    buffers_.set_host_device(tensor.device());
    return with_torch_errors([&] { return buffers_.write(tensor); });
  }

  void run(const Call& call) const {
    const int outer_tag = Backend::collective_tag;
    const auto restore = c10::make_scope_exit([&] { Backend::collective_tag = outer_tag; });
    Backend::collective_tag ^= tag_;
    backend_.admit(title_, {}, {});
    if (backend_.try_run_alone(call)) return;
    backend_.run({.type = c10d::OpType::UNKNOWN,
                  .title = title_,
                  .inputs = {},
                  .results = {},
                  .is_async = false,
                  .is_direct = true},
                 [&](OpRequest& request) { request.run(call); });
  }

 private:
  const c10::NoGradGuard no_grad_;
  Backend& backend_;
  const char* title_;
  int tag_;
  TensorBuffers buffers_;
  c10::SmallVector<Tensor, 3> copies_;
};

// Where Shoal writes a result that should end up in `out`, if there is one.
Tensor host_result(const OptionalTensor& out, at::IntArrayRef shape, at::ScalarType scalar) {
  if (out && is_usable(*out)) return *out;
  return empty_on_reused_pages(out ? out->sizes() : shape, scalar);
}

// An npu takes over the memory of a new result.
Tensor moved_to(c10::Device device, const Tensor& result) {
  if (!npu::is_npu(device)) return result.to(device);
  Tensor moved = at::detail::make_tensor<c10::TensorImpl>(
      npu::adopt(result.storage(), device), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
      result.dtype());
  moved.unsafeGetTensorImpl()->set_sizes_contiguous(result.sizes());
  return moved;
}

Tensor deliver(const Tensor& result, const OptionalTensor& out, c10::Device device) {
  if (!out) return device.is_cpu() ? result : moved_to(device, result);
  if (!out->is_same(result)) return out->copy_(result);
  bump_versions(result);
  return result;
}

Routed route(Backend& backend, const Tensor& ids, const OptionalTensor& mask,
             const Placement& placement) {
  BlockingCall call(backend, "shoal:route", 0);
  const std::size_t tokens = c10::multiply_integers(ids.sizes().slice(0, ids.dim() - 1));
  const std::size_t top_k = ids.size(-1);
  const auto [count, shared_ranks, shared_count] = placement;
  Routing routing;
  call.route({call.read(ids), tokens, top_k, call.read(mask, at::kBool)},
             {count, shared_ranks, shared_count}, routing);
  const Tensor counts = at::detail::empty_cpu({std::ssize(routing.counts())}, at::kLong);
  std::ranges::copy(routing.counts(), counts.mutable_data_ptr<std::int64_t>());
  return {routing, deliver(counts, {}, ids.device())};
}

// `scalar` is the type of the rows, which says whether to quantise them.
Dispatched dispatch(Backend& backend, const Routing& routing, const Tensor& tokens,
                    at::ScalarType scalar, const OptionalTensor& smoothing, OptionalTensor out,
                    int tag) {
  BlockingCall call(backend, "shoal:dispatch", tag);
  const auto rows = static_cast<std::int64_t>(routing.rows());
  const std::int64_t hidden = tokens.size(-1);
  // With too few rows, the library refuses the call on every rank.
  if (out && out->size(0) > rows) out = out->narrow(0, 0, rows);
  const Tensor result = host_result(out, {rows, hidden}, scalar);
  OptionalTensor scales;
  RowQuantization quantization;
  if (scalar != tokens.scalar_type()) {
    scales = at::detail::empty_cpu({rows}, at::kFloat);
    quantization = {scalar == at::kChar ? Quantization::int8 : Quantization::fp8,
                    call.write(*scales), call.read(smoothing, at::kFloat)};
  }
  call.dispatch(routing, call.read(tokens), call.write(result), hidden, quantization);
  if (scales) scales = deliver(*scales, {}, tokens.device());
  return {deliver(result, out, tokens.device()), scales};
}

std::pair<Routed, Dispatched> route_and_dispatch(Backend& backend, const Tensor& ids,
                                                 const OptionalTensor& mask,
                                                 const Placement& placement, const Tensor& tokens,
                                                 at::ScalarType scalar,
                                                 const OptionalTensor& smoothing,
                                                 const OptionalTensor& out) {
  const Routed routed = route(backend, ids, mask, placement);
  return {routed, dispatch(backend, routed.first, tokens, scalar, smoothing, out, 0)};
}

Tensor combine(Backend& backend, const Routing& routing, const Tensor& rows,
               const OptionalTensor& weights, const OptionalTensor& addend,
               const OptionalTensor& out, const Sizes& shape, int tag) {
  BlockingCall call(backend, "shoal:combine", tag);
  const at::ScalarType scalar = rows.scalar_type();
  const Tensor result = host_result(out, shape, scalar);
  const bool is_alike = addend && addend->scalar_type() == scalar;
  call.combine(routing, call.read(rows), call.read(weights, at::kFloat), call.write(result),
               rows.size(-1), call.read(addend, is_alike ? scalar : at::kFloat));
  return deliver(result, out, rows.device());
}

// Returns the union of all ranks' `flags`, and the highest rank that refuses its call, or -1.
std::pair<int, int> agree(Backend& backend, int flags, bool refuses) {
  // The tag keeps an all-reduce of the program's own from pairing with these.
  const BlockingCall call(backend, "shoal:moe_agreement", 0x4D6F45);
  std::array any{flags, static_cast<int>(refuses)};
  call.all_reduce(any, any, Reduce::bit_or);
  std::array refuser{refuses ? backend.getRank() : -1};
  if (any[1] != 0) call.all_reduce(refuser, refuser, Reduce::max);
  return {any[0], refuser[0]};
}

Tensor origins(const Routing& routing) {
  const std::span<const RowOrigin> all = routing.origins();
  Tensor result = at::detail::empty_cpu({std::ssize(all), 3}, at::kLong);
  auto* next = result.mutable_data_ptr<std::int64_t>();
  for (const RowOrigin& each : all) {
    for (const std::int32_t value : {each.rank, each.token, each.choice}) *next++ = value;
  }
  return result;
}

}  // namespace
}  // namespace moe

void bind_moe_calls(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  pybind11::module_ calls = module.def_submodule("moe");
  pybind11::class_<Routing>(calls, "Routing")
      .def("first_expert", &Routing::first_expert)
      .def("rows", &Routing::rows)
      .def("origins", &moe::origins);
  calls.def("route", &moe::route, without_gil);
  calls.def("dispatch", &moe::dispatch, without_gil);
  calls.def("route_and_dispatch", &moe::route_and_dispatch, without_gil);
  calls.def("combine", &moe::combine, without_gil);
  calls.def("agree", &moe::agree, without_gil);
}

}  // namespace shoal::pytorch
