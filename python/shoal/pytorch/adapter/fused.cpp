#include "fused.hpp"

#include <c10/util/accumulate.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include "direct.hpp"

namespace shoal::pytorch {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// What all fused calls have: this rank's contribution, the result, and perhaps the collective's own
// result, from before the arithmetic.
struct FusedBuffers {
  Input in;
  Output out;
  Output intermediate;
};

void run_fused(Backend& backend, const char* title, const Tensor& in, const Tensor& out,
               const OptionalTensor& intermediate,
               c10::function_ref<void(OpRequest&, const FusedBuffers&)> add_call) {
  c10::SmallVector<Tensor, 2> results{out};
  if (intermediate) results.push_back(*intermediate);
  const auto lower = [&](OpRequest& request) {
    // Refuses a type that has no sum. A chip's limits do not apply to these calls.
    [[maybe_unused]] const ReduceSpec sum(request.name, c10d::ReduceOp::SUM, in.scalar_type(),
                                          nullptr);
    request.bumps_versions = true;
    TensorBuffers& buffers = request.buffers();
    add_call(request, {buffers.read(in), buffers.write(out),
                       intermediate ? buffers.write(*intermediate) : Output()});
  };
  backend.run({.type = c10d::OpType::UNKNOWN,
               .title = title,
               .inputs = in,
               .results = results,
               .is_async = false,
               .is_direct = true},
              lower);
}

void all_gather_add(Backend& backend, const Tensor& part, const Tensor& addend, const Tensor& sum,
                    const OptionalTensor& gathered) {
  const auto add_call = [&](OpRequest& request, const FusedBuffers& data) {
    request.all_gather_add(data.in, request.buffers().read(addend), data.out, data.intermediate);
  };
  run_fused(backend, "shoal:all_gather_add", part, sum, gathered, add_call);
}

void all_reduce_add_rms_norm(Backend& backend, const Tensor& in, const Tensor& residual,
                             const Tensor& weight, float epsilon, const Tensor& out,
                             const Tensor& sum) {
  const auto add_call = [&](OpRequest& request, const FusedBuffers& data) {
    TensorBuffers& buffers = request.buffers();
    request.all_reduce_add_rms_norm(data.in, buffers.read(residual), buffers.read(weight), epsilon,
                                    data.out, data.intermediate);
  };
  run_fused(backend, "shoal:all_reduce_add_rms_norm", in, out, sum, add_call);
}

// A decoder makes this call in every layer, where Python's checks would take most of its time.
// Returns None, having done nothing, unless the arguments are plainly right.
pybind11::object try_norm(pybind11::handle input, pybind11::handle residual,
                          pybind11::handle weight, double epsilon, pybind11::handle out,
                          pybind11::handle sum, pybind11::handle group) {
  const auto backend = direct_backend(input, group);
  if (!backend) return pybind11::none();
  const Tensor& in = THPVariable_Unpack(input.ptr());
  const auto has_shape = [&](pybind11::handle object, at::IntArrayRef shape) {
    if (!skips_dispatcher(object)) return false;
    const Tensor& tensor = THPVariable_Unpack(object.ptr());
    return tensor.sizes() == shape && tensor.scalar_type() == in.scalar_type();
  };
  const at::ScalarType scalar = in.scalar_type();
  if ((scalar != at::kFloat && scalar != at::kBFloat16 && scalar != at::kHalf) || in.dim() == 0 ||
      !has_shape(residual, in.sizes()) || !has_shape(weight, in.size(-1)) ||
      !(out.is_none() || has_shape(out, in.sizes())) ||
      !(sum.is_none() || has_shape(sum, in.sizes()))) {
    return pybind11::none();
  }
  const auto result = [&](pybind11::handle given) {
    return given.is_none() ? in.new_empty(in.sizes()) : THPVariable_Unpack(given.ptr());
  };
  const Tensor normed = result(out), total = result(sum);
  {
    const pybind11::gil_scoped_release release;
    all_reduce_add_rms_norm(*backend, in, THPVariable_Unpack(residual.ptr()),
                            THPVariable_Unpack(weight.ptr()), static_cast<float>(epsilon), normed,
                            total);
  }
  return pybind11::make_tuple(normed, total);
}

// Returns the binding of a matrix fusion, which `add_call(request, matmul, data)` records.
auto matmul_fusion(const char* title,
                   void (*add_call)(OpRequest&, const Matmul&, const FusedBuffers&)) {
  return [=](Backend& backend, const Tensor& left, const Tensor& right, const OptionalTensor& bias,
             const Tensor& out, const OptionalTensor& gathered) {
    const auto add_matmul = [&](OpRequest& request, const FusedBuffers& data) {
      TensorBuffers& buffers = request.buffers();
      const std::size_t rows = c10::multiply_integers(left.sizes().slice(0, left.dim() - 1));
      const std::size_t inner = left.size(-1), columns = out.size(-1);
      const bool is_transposed = !right.is_contiguous();
      const NoAutogradGuard no_autograd;
      const Input factor = buffers.read(is_transposed ? right.t() : right);
      const Input addend = bias ? buffers.read(*bias) : Input();
      add_call(request, {data.in, factor, rows, inner, columns, is_transposed, addend}, data);
    };
    run_fused(backend, title, left, out, gathered, add_matmul);
  };
}

}  // namespace

void bind_fused_calls(BackendClass& backend_class) {
  const auto bind = [&](const char* name, auto method) {
    backend_class.def(name, method, pybind11::call_guard<pybind11::gil_scoped_release>());
  };
  backend_class.def_static("try_norm", &try_norm);
  bind("all_gather_add", &all_gather_add);
  bind("all_reduce_add_rms_norm", &all_reduce_add_rms_norm);
  bind("all_gather_matmul",
       matmul_fusion("shoal:all_gather_matmul", [](auto& request, auto& matmul, auto& data) {
         request.all_gather_matmul(matmul, data.out, data.intermediate);
       }));
  bind("matmul_reduce_scatter",
       matmul_fusion("shoal:matmul_reduce_scatter", [](auto& request, auto& matmul, auto& data) {
         request.matmul_reduce_scatter(matmul, data.out);
       }));
  bind("matmul_all_reduce",
       matmul_fusion("shoal:matmul_all_reduce", [](auto& request, auto& matmul, auto& data) {
         request.matmul_all_reduce(matmul, data.out);
       }));
}

}  // namespace shoal::pytorch
