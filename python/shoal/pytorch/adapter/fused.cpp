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

bool is_fused_float(at::ScalarType scalar) {
  return scalar == at::kFloat || scalar == at::kBFloat16 || scalar == at::kHalf;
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
  if (!is_fused_float(in.scalar_type()) || in.dim() == 0 || !has_shape(residual, in.sizes()) ||
      !has_shape(weight, in.size(-1)) || !(out.is_none() || has_shape(out, in.sizes())) ||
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

// The optional tensors of a product, named as in `Matmul`.
struct MatmulExtras {
  OptionalTensor bias;
  OptionalTensor addend{};
  OptionalTensor row_scale{};
  OptionalTensor column_scale{};
  OptionalTensor antiquant_scale{};
  OptionalTensor antiquant_offset{};
};

void run_matmul(Backend& backend, Collective collective, const Tensor& left, const Tensor& right,
                const MatmulExtras& extras, const Tensor& out, const OptionalTensor& gathered) {
  const auto add_call = [&](OpRequest& request, const FusedBuffers& data) {
    TensorBuffers& buffers = request.buffers();
    const auto read = [&](const OptionalTensor& each) {
      return each ? buffers.read(*each) : Input();
    };
    const std::size_t rows = c10::multiply_integers(left.sizes().slice(0, left.dim() - 1));
    const bool is_transposed = !right.is_contiguous();
    const NoAutogradGuard no_autograd;
    const Matmul matmul{.left = data.in,
                        .right = buffers.read(is_transposed ? right.t() : right),
                        .rows = rows,
                        .inner = static_cast<std::size_t>(left.size(-1)),
                        .columns = static_cast<std::size_t>(out.size(-1)),
                        .right_is_transposed = is_transposed,
                        .bias = read(extras.bias),
                        .row_scale = read(extras.row_scale),
                        .column_scale = read(extras.column_scale),
                        .antiquant_scale = read(extras.antiquant_scale),
                        .antiquant_offset = read(extras.antiquant_offset),
                        .addend = read(extras.addend)};
    if (collective == Collective::all_gather) {
      request.all_gather_matmul(matmul, data.out, data.intermediate);
    } else if (collective == Collective::reduce_scatter) {
      request.matmul_reduce_scatter(matmul, data.out);
    } else {
      request.matmul_all_reduce(matmul, data.out);
    }
  };
  const char* const title = collective == Collective::all_gather ? "shoal:all_gather_matmul"
                            : collective == Collective::reduce_scatter
                                ? "shoal:matmul_reduce_scatter"
                                : "shoal:matmul_all_reduce";
  run_fused(backend, title, left, out, gathered, add_call);
}

template <Collective collective>
void matmul_fusion(Backend& backend, const Tensor& left, const Tensor& right,
                   const OptionalTensor& bias, const OptionalTensor& addend,
                   const OptionalTensor& row_scale, const OptionalTensor& column_scale,
                   const OptionalTensor& antiquant_scale, const OptionalTensor& antiquant_offset,
                   const Tensor& out, const OptionalTensor& gathered) {
  run_matmul(backend, collective, left, right,
             {bias, addend, row_scale, column_scale, antiquant_scale, antiquant_offset}, out,
             gathered);
}

// As `try_norm`, for a product of floats that has at most a bias, and makes its own output.
template <Collective collective>
pybind11::object try_matmul(pybind11::handle input, pybind11::handle other, pybind11::handle bias,
                            pybind11::handle group) {
  const auto backend = direct_backend(input, group);
  if (!backend || !skips_dispatcher(other) || !(bias.is_none() || skips_dispatcher(bias))) {
    return pybind11::none();
  }
  const Tensor& left = THPVariable_Unpack(input.ptr());
  const Tensor& right = THPVariable_Unpack(other.ptr());
  const MatmulExtras extras{bias.is_none() ? OptionalTensor() : THPVariable_Unpack(bias.ptr())};
  const at::ScalarType scalar = left.scalar_type();
  const std::int64_t ranks = backend->getSize();
  if (!is_fused_float(scalar) || right.scalar_type() != scalar || left.dim() < 2 ||
      right.dim() != 2 || right.size(0) != left.size(-1) ||
      (collective == Collective::reduce_scatter && left.size(0) % ranks != 0) ||
      (extras.bias &&
       (extras.bias->scalar_type() != scalar || extras.bias->sizes() != right.sizes().slice(1)))) {
    return pybind11::none();
  }
  at::DimVector shape(left.sizes());
  shape.back() = right.size(1);
  if (collective == Collective::all_gather) shape.front() *= ranks;
  if (collective == Collective::reduce_scatter) shape.front() /= ranks;
  const Tensor out = left.new_empty(shape);
  {
    const pybind11::gil_scoped_release release;
    run_matmul(*backend, collective, left, right, extras, out, std::nullopt);
  }
  return pybind11::cast(out);
}

}  // namespace

void bind_fused_calls(BackendClass& backend_class) {
  const auto bind = [&](const char* name, auto method) {
    backend_class.def(name, method, pybind11::call_guard<pybind11::gil_scoped_release>());
  };
  backend_class.def_static("try_norm", &try_norm);
  bind("all_gather_add", &all_gather_add);
  bind("all_reduce_add_rms_norm", &all_reduce_add_rms_norm);
  backend_class.def_static("try_all_gather_matmul", &try_matmul<Collective::all_gather>);
  backend_class.def_static("try_matmul_reduce_scatter", &try_matmul<Collective::reduce_scatter>);
  backend_class.def_static("try_matmul_all_reduce", &try_matmul<Collective::all_reduce>);
  bind("all_gather_matmul", &matmul_fusion<Collective::all_gather>);
  bind("matmul_reduce_scatter", &matmul_fusion<Collective::reduce_scatter>);
  bind("matmul_all_reduce", &matmul_fusion<Collective::all_reduce>);
}

}  // namespace shoal::pytorch
