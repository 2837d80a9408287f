#include "operators.hpp"

#include <ATen/EmptyTensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend.hpp"
#include "direct.hpp"

namespace shoal::pytorch {
namespace operators {
namespace {

namespace py = pybind11;
using at::Tensor;
using c10d::OpType;

c10d::ReduceOp reduce_op(const char* call, std::string_view op) {
  if (op == "sum") return c10d::ReduceOp::SUM;
  if (op == "avg") return c10d::ReduceOp::AVG;
  if (op == "min") return c10d::ReduceOp::MIN;
  if (op == "max") return c10d::ReduceOp::MAX;
  TORCH_CHECK_VALUE(op == "prod", call, ": op is \"", op, "\", not sum, avg, min, max or prod.");
  return c10d::ReduceOp::PRODUCT;
}

Quantization quantization_named(std::string_view name) {
  if (name == "int8") return Quantization::int8;
  TORCH_CHECK_VALUE(name == "fp8", "all_reduce: quantization is \"", name,
                    "\", not int8, fp8 or None.");
  return Quantization::fp8;
}

Tensor empty_result(const Tensor& input, at::IntArrayRef shape) {
  if (input.is_cpu()) return at::detail::empty_cpu(shape, input.scalar_type());
  return input.new_empty(shape);
}

// It lists no results, since a second reference to a tensor makes PyTorch take the GIL.
void run(Backend& backend, OpType type, const char* title, const Tensor& in, Lowering lower) {
  backend.run({.type = type, .title = title, .inputs = in, .is_async = false, .is_direct = true},
              lower);
}

// A tensor cut along one dimension into a part for each rank.
class Partition {
 public:
  Partition(const char* call, const Backend& backend, const Tensor& input, std::int64_t dim)
      : call_(call), rank_(backend.getRank()), lengths_(backend.getSize()) {
    TORCH_CHECK_VALUE(dim >= -input.dim() && dim < input.dim(), call, ": dim is ", dim,
                      ", but the tensor has ", input.dim(), " dimensions.");
    dim_ = dim < 0 ? dim + input.dim() : dim;
    shape_.assign(input.sizes().begin(), input.sizes().end());
  }

  // The input is this rank's part.
  void join(at::OptionalIntArrayRef sizes) {
    const std::int64_t own = shape_[dim_];
    set_lengths(sizes, own);
    TORCH_CHECK_VALUE(lengths_[rank_] == own, call_, ": sizes gives this rank ", lengths_[rank_],
                      ", but dimension ", dim_, " of its tensor is ", own, ".");
    shape_[dim_] = c10::sum_integers(lengths_);
  }

  // The input is the whole.
  void cut(at::OptionalIntArrayRef sizes) {
    const std::int64_t all = shape_[dim_];
    set_lengths(sizes, all / std::ssize(lengths_));
    TORCH_CHECK_VALUE(sizes || c10::sum_integers(lengths_) == all, call_, ": dimension ", dim_,
                      ", of ", all, ", does not divide among ", lengths_.size(),
                      " ranks. Pass sizes.");
    TORCH_CHECK_VALUE(c10::sum_integers(lengths_) == all, call_, ": sizes ", *sizes,
                      " do not add up to dimension ", dim_, ", of ", all, ".");
    shape_[dim_] = lengths_[rank_];
  }

  at::IntArrayRef result_shape() const { return shape_; }
  bool is_even() const { return std::ranges::count(lengths_, lengths_[0]) == std::ssize(lengths_); }

  // Tensors whose elements, end to end, are the parts in rank order.
  Tensors parts_of(const Tensor& whole) const {
    if (c10::multiply_integers(whole.sizes().slice(0, dim_)) <= 1) return {whole};
    const NoAutogradGuard no_autograd;
    return whole.split_with_sizes(lengths_, dim_);
  }

  // Ranks that agree on the counts may still cut differently, and their tags then differ.
  int tag() const {
    const at::IntArrayRef shape = shape_;
    const std::uint64_t before = c10::multiply_integers(shape.slice(0, dim_));
    const std::uint64_t after = c10::multiply_integers(shape.slice(dim_ + 1));
    return static_cast<int>(((before - 1) * 1'000'003 + (after - 1)) % 0x7FFFFF << 8);
  }

  Counts counts(at::ScalarType scalar) const {
    at::DimVector slice = shape_;
    slice[dim_] = 1;
    Counts counts(lengths_.begin(), lengths_.end());
    for (auto& count : counts) count *= c10::multiply_integers(slice) * DtypeInfo(scalar).units;
    return counts;
  }

 private:
  void set_lengths(at::OptionalIntArrayRef sizes, std::int64_t even) {
    if (!sizes) return std::fill(lengths_.begin(), lengths_.end(), even);
    // The upper limit keeps their sum from overflowing.
    const auto fits = [](std::int64_t each) { return each >= 0 && each >> 40 == 0; };
    TORCH_CHECK_VALUE(sizes->size() == lengths_.size() && std::ranges::all_of(*sizes, fits), call_,
                      ": sizes is ", *sizes, ", but needs a length for each of ", lengths_.size(),
                      " ranks.");
    lengths_.assign(sizes->begin(), sizes->end());
  }

  const char* call_;
  int rank_;
  at::DimVector lengths_;
  std::int64_t dim_ = 0;
  at::DimVector shape_;
};

void run_on_parts(Backend& backend, OpType type, const char* title, const Tensor& in,
                  const Partition& partition, Lowering lower) try {
  run(backend, type, title, in, [&](OpRequest& request) {
    lower(request);
    request.calls.back().tag = partition.tag();
  });
} catch (const c10::DistBackendError& error) {
  if (partition.tag() == 0 || error.msg().find(" tag") == std::string::npos) throw;
  C10_THROW_ERROR(DistBackendError,
                  c10::str(error.msg(), "\nRanks must agree on dim, and on the ",
                           "other dimensions. This rank passed ", in.sizes(), "."));
}

void all_reduce_into(Backend& backend, const Tensor& in, const Tensor& out, std::string_view op,
                     Quantization format = Quantization::none) {
  const char* const name = "all_reduce";
  const c10d::ReduceOp asked = reduce_op(name, op);
  const auto call_on = [&](TensorBuffers& buffers) -> Call {
    const ReduceSpec reduction =
        backend.reduction_for(Collective::all_reduce, name, asked, in.scalar_type());
    const Output result = in.is_same(out) ? buffers.update(out) : buffers.write(out);
    return {.collective = Collective::all_reduce,
            .in = in.is_same(out) ? Input(result) : buffers.read(in),
            .out = result,
            .op = reduction.op,
            .quantization = format};
  };
  // Decoding makes many of these, so small that the general way would take most of their time.
  if (is_host_memory(in) && in.layout() == at::kStrided && in.numel() != 0 && is_plain(in)) {
    with_torch_errors([&] { backend.admit(name, in, {}); });
    TensorBuffers buffers(name, StartMode::blocking);
    buffers.set_host_device(in.device());
    if (backend.try_run_alone(with_torch_errors([&] { return call_on(buffers); }))) return;
  }
  run(backend, OpType::ALLREDUCE, "shoal:all_reduce", in,
      [&](OpRequest& request) { request.run(call_on(request.buffers())); });
}

// Returns an undefined tensor, which stands for the input.
Tensor all_reduce_(Backend& backend, const Tensor& tensor, std::string_view op) {
  all_reduce_into(backend, tensor, tensor, op);
  bump_versions(tensor);
  return {};
}

Tensor all_reduce(Backend& backend, const Tensor& input, std::string_view op) {
  Tensor result = empty_result(input, input.sizes());
  all_reduce_into(backend, input, result, op);
  return result;
}

Tensor quantized_all_reduce_(Backend& backend, const Tensor& tensor, std::string_view format,
                             std::string_view op) {
  all_reduce_into(backend, tensor, tensor, op, quantization_named(format));
  bump_versions(tensor);
  return {};
}

Tensor quantized_all_reduce(Backend& backend, const Tensor& input, std::string_view format,
                            std::string_view op) {
  Tensor result = empty_result(input, input.sizes());
  all_reduce_into(backend, input, result, op, quantization_named(format));
  return result;
}

// For DDP's hooks. It is asynchronous and in place, as `dist.all_reduce` with AVG would be.
WorkPointer start_quantized_average(Backend& backend, const Tensor& tensor,
                                    std::string_view format) {
  const auto lower = [&](OpRequest& request) {
    const Output data = request.buffers().update(tensor);
    request.bumps_versions = true;
    request.all_reduce(data, data, Reduce::avg, quantization_named(format));
  };
  return backend.run(
      {.type = OpType::ALLREDUCE, .title = "shoal:all_reduce", .inputs = tensor, .results = tensor},
      lower);
}

Tensor all_gather(Backend& backend, const Tensor& part, std::int64_t dim,
                  at::OptionalIntArrayRef sizes) {
  Partition partition("all_gather", backend, part, dim);
  partition.join(sizes);
  Tensor whole = empty_result(part, partition.result_shape());
  run_on_parts(backend, OpType::ALLGATHER, "shoal:all_gather", part, partition,
               [&](OpRequest& request) {
                 const Input in = request.buffers().read(part);
                 const Output out = request.buffers().write(partition.parts_of(whole));
                 if (partition.is_even()) return request.all_gather(in, out);
                 const Counts counts = partition.counts(part.scalar_type());
                 request.all_gather_v(in, out, Parts(counts));
               });
  return whole;
}

Tensor reduce_scatter(Backend& backend, const Tensor& whole, std::int64_t dim,
                      at::OptionalIntArrayRef sizes, std::string_view op) {
  const c10d::ReduceOp asked = reduce_op("reduce_scatter", op);
  Partition partition("reduce_scatter", backend, whole, dim);
  partition.cut(sizes);
  Tensor part = empty_result(whole, partition.result_shape());
  const auto lower = [&](OpRequest& request) {
    const ReduceSpec reduction =
        backend.reduction_for(Collective::reduce_scatter, request.name, asked, whole.scalar_type());
    const Input in = request.buffers().read(partition.parts_of(whole));
    const Output out = request.buffers().write(part);
    if (partition.is_even()) return request.reduce_scatter(in, out, reduction.op);
    const Counts counts = partition.counts(whole.scalar_type());
    request.reduce_scatter_v(in, Parts(counts), out, reduction.op);
  };
  run_on_parts(backend, OpType::REDUCE_SCATTER, "shoal:reduce_scatter", whole, partition, lower);
  return part;
}

// The type in which Python passes an argument.
template <class Argument>
using FromPython = std::conditional_t<std::is_same_v<Argument, at::OptionalIntArrayRef>,
                                      const std::optional<Sizes>&, Argument>;

at::OptionalIntArrayRef to_kernel(const std::optional<Sizes>& sizes) {
  return sizes ? at::OptionalIntArrayRef(*sizes) : std::nullopt;
}

template <class Argument>
Argument to_kernel(Argument argument) requires std::is_trivially_copyable_v<Argument> {
  return argument;
}

template <auto kernel>
struct Entry;

// The two ways into a kernel.
template <class... Arguments, Tensor (*kernel)(Backend&, const Tensor&, Arguments...)>
struct Entry<kernel> {
  static py::object from_python(py::handle input, FromPython<Arguments>... arguments,
                                py::handle group) {
    const auto backend = direct_backend(input, group);
    if (!backend) return py::none();
    const Tensor& tensor = THPVariable_Unpack(input.ptr());
    const Tensor result = [&] {
      const py::gil_scoped_release release;
      return kernel(*backend, tensor, to_kernel(arguments)...);
    }();
    return result.defined() ? py::cast(result) : py::reinterpret_borrow<py::object>(input);
  }

  static Tensor from_dispatcher(const Tensor& input, Arguments... arguments, std::string_view name,
                                std::int64_t rank, std::int64_t ranks, std::int64_t tag) {
    const auto group = c10d::resolve_process_group(std::string(name));
    auto backend = backend_of(*group, input);
    if (!backend || backend->getRank() != rank || backend->getSize() != ranks) {
      // Python can see through the debugging wrapper, and otherwise says what is wrong.
      const py::gil_scoped_acquire gil;
      backend = py::module_::import("shoal._operators")
                    .attr("backend_named")(name, rank, ranks)
                    .template cast<c10::intrusive_ptr<Backend>>();
    }
    const int outer_tag = Backend::collective_tag;
    const auto restore = c10::make_scope_exit([&] { Backend::collective_tag = outer_tag; });
    if (tag != 0) Backend::collective_tag = static_cast<int>(tag);
    return kernel(*backend, input, arguments...);
  }
};

// `all_reduce_(tensor, op, group)`, without the cost of pybind11's overloads.
PyObject* call_all_reduce_(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  if (count != 3 || !PyUnicode_Check(arguments[1])) Py_RETURN_NONE;
  const auto op = py::handle(arguments[1]).cast<std::string_view>();
  return Entry<all_reduce_>::from_python(arguments[0], op, arguments[2]).release().ptr();
  END_HANDLE_TH_ERRORS
}

// The gradients are in Python, which costs more than a small call. This goes there only if needed.
void autograd_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  const Tensor& input = (*stack)[stack->size() - op.schema().arguments().size()].toTensor();
  const c10::DispatchKeySet below = keys & c10::after_autograd_keyset;
  if (input.requires_grad() && c10::GradMode::is_enabled()) {
    // Python's kernel still has every other device's key.
    return op.redispatchBoxed(below.add(c10::DispatchKey::AutogradOther), stack);
  }
  const at::AutoDispatchBelowAutograd below_autograd;
  op.redispatchBoxed(below, stack);
}

void add_autograd_kernels(torch::Library& library) {
  for (const char* name : {"all_reduce", "quantized_all_reduce", "all_gather", "reduce_scatter"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&autograd_kernel>());
  }
}

TORCH_LIBRARY_IMPL(shoal, AutogradCPU, library) { add_autograd_kernels(library); }
TORCH_LIBRARY_IMPL(shoal, AutogradPrivateUse1, library) { add_autograd_kernels(library); }

TORCH_LIBRARY_IMPL(shoal, CompositeExplicitAutograd, library) {
  library.impl("all_reduce", &Entry<all_reduce>::from_dispatcher);
  library.impl("quantized_all_reduce", &Entry<quantized_all_reduce>::from_dispatcher);
  library.impl("all_gather", &Entry<all_gather>::from_dispatcher);
  library.impl("reduce_scatter", &Entry<reduce_scatter>::from_dispatcher);
}

}  // namespace
}  // namespace operators

void sum_in_place(Backend& backend, const at::Tensor& tensor, int tag) {
  const int outer_tag = std::exchange(Backend::collective_tag, tag);
  const auto restore = c10::make_scope_exit([&] { Backend::collective_tag = outer_tag; });
  operators::all_reduce_into(backend, tensor, tensor, "sum");
}

void bind_operators(pybind11::module_& module) {
  using namespace operators;
  const auto bind = [&](const char* name, auto function) {
    module.def(name, function);
    // The dispatcher converts other arguments, or names the one that it cannot.
    module.def(name, [](const pybind11::args& /*others*/) {});
  };
  static PyMethodDef fast_calls[] = {
      {"all_reduce_",
       reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&call_all_reduce_)),
       METH_FASTCALL, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), fast_calls) != 0) throw pybind11::error_already_set();
  bind("all_reduce", &Entry<all_reduce>::from_python);
  bind("quantized_all_reduce", &Entry<quantized_all_reduce>::from_python);
  bind("quantized_all_reduce_", &Entry<quantized_all_reduce_>::from_python);
  module.def("start_quantized_average", &start_quantized_average,
             pybind11::call_guard<pybind11::gil_scoped_release>());
  bind("all_gather", &Entry<all_gather>::from_python);
  bind("reduce_scatter", &Entry<reduce_scatter>::from_python);
  module.def("direct_backend", [](const pybind11::list& tensors, pybind11::handle group) {
    const bool are_plain = std::all_of(tensors.begin(), tensors.end(), skips_dispatcher);
    return are_plain ? direct_backend(tensors[0], group) : nullptr;
  });
}

}  // namespace shoal::pytorch
