// The Python module shoal._core, and its meshes, layouts and plans. See python/shoal/_core.pyi.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "communicator.hpp"
#include "runtime.hpp"
#include "shoal/chip.hpp"
#include "shoal/infer.hpp"
#include "shoal/summaries.hpp"

namespace py = pybind11;

// Plain data is passed as tuples, since each bound class costs compile time.
template <>
struct py::detail::type_caster<shoal::Interval> {
  PYBIND11_TYPE_CASTER(shoal::Interval, const_name("tuple[int, int]"));
  static handle cast(const shoal::Interval& interval, return_value_policy, handle) {
    return py::make_tuple(interval.start, interval.stop).release();
  }
};

namespace shoal {
namespace {

using Step = Redistribution::Step;
using Dimension = std::tuple<std::vector<int>, Extents, Extents>;
/// An address, a count of elements and their type. Nothing checks that they are valid.
using Memory = std::tuple<std::uintptr_t, std::size_t, std::string>;

Output view_of(const Memory& memory) {
  const auto& [address, count, type] = memory;
  return {reinterpret_cast<void*>(address), count, parse_data_type(type)};
}

std::span<std::byte> bytes_of(const Memory& memory) {
  const Output view = view_of(memory);
  return {static_cast<std::byte*>(view.data), view.count * size_of(view.type)};
}

Layout make_layout(const Mesh& mesh, const std::vector<Dimension>& dimensions,
                   const std::vector<int>& partial_axes, const std::string& partial_op) {
  std::vector<Sharding> shardings;
  shardings.reserve(dimensions.size());
  for (const auto& [axes, segments, cuts] : dimensions) shardings.push_back({axes, segments, cuts});
  return {mesh, shardings, partial_axes, parse_reduce(partial_op)};
}

py::list dimensions_of(const Layout& layout) {
  py::list all;
  for (const Sharding& each : layout.dimensions()) {
    all.append(py::make_tuple(each.axes, each.segments, each.cuts));
  }
  return all;
}

template <class Value>
py::class_<Value> bind_value(py::module_& module, const char* name) {
  return py::class_<Value>(module, name)
      .def("__eq__", &Value::operator==, py::is_operator())
      .def("__hash__", &Value::hash)
      .def("__str__", [](const Value& value) { return to_string(value); });
}

void bind_layouts(py::module_& module) {
  bind_value<Mesh>(module, "Mesh")
      .def(py::init<std::vector<int>, std::vector<std::string>, std::vector<int>>())
      .def("ranks", &Mesh::ranks)
      .def("axis", &Mesh::axis)
      .def("group", [](const Mesh& mesh, int rank,
                       const std::vector<int>& axes) { return mesh.group(rank, axes); })
      .def("layout", &Mesh::layout);
  bind_value<Layout>(module, "Layout")
      .def(py::init(&make_layout))
      .def("dimensions", &dimensions_of)
      .def("partial_axes", &Layout::partial_axes)
      .def("partial_op", [](const Layout& layout) { return to_string(layout.partial_op()); })
      .def("tensor_map", &Layout::tensor_map)
      .def("example_shape", &example_shape);
  py::class_<TensorSpec>(module, "TensorSpec")
      .def(py::init([](const Extents& shape, const Layout& layout, const std::string& type) {
        TensorSpec tensor{shape, layout, parse_data_type(type)};
        tensor.check();
        return tensor;
      }))
      .def("shape", [](const TensorSpec& tensor) { return tensor.shape; })
      .def("layout", [](const TensorSpec& tensor) { return tensor.layout; })
      .def("intervals", &TensorSpec::intervals)
      .def("local_shape", &TensorSpec::local_shape)
      .def("draw_text", &draw_text);
  module.def("draw_svg",
             [](const std::vector<TensorSpec>& tensors, const std::vector<std::string>& titles) {
               return draw_svg(tensors, titles);
             });
}

py::list steps_of(const TensorSpec& from, const Layout& to, int rank) {
  py::list steps;
  for (const Step& step : plan_redistribution(from, to).steps) {
    py::list transfers;
    for (const auto& each : step.transfers(rank)) {
      transfers.append(py::make_tuple(each.peer, each.send, each.receive));
    }
    steps.append(py::make_tuple(step.collective ? to_string(*step.collective) : "", transfers,
                                step.from, step.to, step.fills));
  }
  return steps;
}

py::list merges_of(const OperatorPlan& plan, int rank) {
  py::list all;
  for (std::size_t index = 0; index < plan.merges.size(); ++index) {
    const OperatorPlan::Merge& merge = plan.merges[index];
    all.append(
        py::make_tuple(merge.dimensions, merge.axes, merge.count, plan.summary_bytes(index, rank)));
  }
  return all;
}

py::list ranges_of(const OperatorPlan& plan, int rank) {
  py::list all;
  for (std::size_t output = 0; output < plan.ranges.size(); ++output) {
    const OperatorPlan::Range range = plan.local_range(output, rank);
    all.append(py::make_tuple(range.dimension, range.start, range.stop, range.step));
  }
  return all;
}

py::dict facts_of(const OperatorPlan& plan) {
  py::list inputs;
  py::list collectives;
  for (const Redistribution& input : plan.inputs) inputs.append(input.to);
  for (const Collective each : plan.collectives) collectives.append(to_string(each));
  py::dict facts;
  facts["inputs"] = inputs;
  facts["outputs"] = py::cast(plan.outputs, py::return_value_policy::copy);
  facts["masked_dimension"] = plan.masked_dimension;
  facts["divisor"] = plan.divisor;
  facts["collectives"] = collectives;
  facts["bytes_received"] = plan.bytes_received;
  return facts;
}

void bind_plans(py::module_& module) {
  py::class_<OperatorPlan>(module, "OperatorPlan")
      .def(py::init([](const std::string& op, const std::vector<TensorSpec>& inputs,
                       const OperatorArguments& arguments, const std::string& policy) {
        return *infer(op, inputs, arguments, parse_policy(policy));
      }))
      .def("facts", &facts_of)
      .def("merges", &merges_of)
      .def("ranges", &ranges_of)
      .def("bytes_received_by", &OperatorPlan::bytes_received_by)
      .def("__str__", [](const OperatorPlan& plan) { return to_string(plan); });
  module.def("steps", &steps_of);
  module.def("register_rule",
             [](const std::string& op, const std::string& text) { register_rule(op, text); });
}

void bind_summaries(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def(
      "summarise_topk",
      [](const OperatorPlan& plan, int rank, const Memory& in, bool largest, const Memory& out) {
        summarise_topk(plan, rank, view_of(in), largest, bytes_of(out));
      },
      without_gil);
  module.def(
      "finish_topk",
      [](const OperatorPlan& plan, int rank, const Memory& gathered, bool largest,
         const Memory& values, const Memory& indices) {
        finish_topk(plan, rank, bytes_of(gathered), largest, view_of(values), view_of(indices));
      },
      without_gil);
  module.def(
      "summarise_layer_norm",
      [](const OperatorPlan& plan, int rank, const Memory& in, const Memory& out) {
        summarise_layer_norm(plan, rank, view_of(in), bytes_of(out));
      },
      without_gil);
  module.def(
      "finish_layer_norm",
      [](const OperatorPlan& plan, int rank, const Memory& gathered, const Memory& in,
         const Memory& weight, const Memory& bias, double eps, const Memory& out,
         const Memory& statistics) {
        const Output rows = view_of(statistics);
        finish_layer_norm(plan, rank, bytes_of(gathered), view_of(in), view_of(weight),
                          view_of(bias), eps, view_of(out),
                          {static_cast<double*>(rows.data), rows.count});
      },
      without_gil);
}

// Raises `shoal.Error`, where pybind11 would raise `LayoutError`.
template <class Body>
auto with_shoal_errors(const Body& body) {
  try {
    return body();
  } catch (const Error&) {
    python::set_python_error();
    throw py::error_already_set();
  }
}

void check_chip_moe(const std::string& call, const std::string& type, std::size_t tokens,
                    std::size_t top_k, std::size_t hidden, std::size_t experts, int shared_ranks,
                    int shared_count) {
  with_shoal_errors([&] {
    if (const Chip* chip = Chip::from_environment()) {
      chip->check_moe(call, parse_data_type(type), {{}, tokens, top_k}, hidden,
                      {experts, shared_ranks, shared_count});
    }
  });
}

void bind_chip(py::module_& module) {
  module.def("soc_name", [] { return with_shoal_errors(Chip::reported_name); });
  module.def("check_chip_moe", &check_chip_moe);
}

}  // namespace
}  // namespace shoal

PYBIND11_MODULE(_core, module) {
  // Nothing that pybind11 binds communicates, so every error there is about an argument.
  py::register_local_exception<shoal::Error>(module, "LayoutError", PyExc_ValueError);
  shoal::bind_layouts(module);
  shoal::bind_plans(module);
  shoal::bind_summaries(module);
  shoal::bind_chip(module);
  if (!shoal::python::bind_communicator(module.ptr())) throw py::error_already_set();
}
