// The adapter's Python module. PyTorch has already bound every method that a backend overrides.
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.hpp"
#include "call_cache.hpp"
#include "ddp_timer.hpp"
#include "errors.hpp"
#include "flight_recorder.hpp"
#include "fused.hpp"
#include "futures.hpp"
#include "hccl.hpp"
#include "interrupts.hpp"
#include "moe.hpp"
#include "npu/device.hpp"
#include "operators.hpp"
#include "shoal/interrupt.hpp"
#include "shoal/status.hpp"

namespace {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

template <class Made, class... Arguments>
auto making(shoal::pytorch::Backend::Pointer (*create)(typename Made::Factory, Arguments...)) {
  return [create](Arguments... arguments) { return create(&Made::make, arguments...); };
}

template <class Made, class Class>
void bind_constructors(Class& backend_class) {
  backend_class.def_static("start", making<Made>(&Made::start), WithoutGil())
      .def_static("derive", making<Made>(&Made::derive), WithoutGil())
      .def_static("without_members", making<Made>(&Made::without_members), WithoutGil());
}

// The fields of each `shoal.Straggler`.
auto stragglers_of(shoal::pytorch::Backend& backend) {
  std::vector<std::tuple<int, std::string, double, double, std::string>> all;
  for (const shoal::Straggler& each : shoal::pytorch::with_torch_errors(
           [&] { return shoal::stragglers(backend.communicator()); })) {
    all.emplace_back(each.rank, to_string(each.collective), each.share, each.lateness.count(),
                     each.text);
  }
  return all;
}

}  // namespace

PYBIND11_MODULE(shoal_adapter, module) {
  namespace py = pybind11;
  namespace futures = shoal::pytorch::futures;
  namespace recorder = shoal::pytorch::flight_recorder;
  using shoal::pytorch::Backend;
  using shoal::pytorch::HcclBackend;
  using shoal::pytorch::HcclOptions;

  shoal::pytorch::BackendClass backend_class(module, "ProcessGroupShoal");
  shoal::pytorch::bind_fused_calls(backend_class);
  shoal::pytorch::bind_operators(module);
  shoal::pytorch::bind_moe_calls(module);
  py::module_ call_cache = module.def_submodule("call_cache");
  shoal::pytorch::bind_call_cache(call_cache);
  py::module_ device = module.def_submodule("npu");
  shoal::pytorch::npu::bind_device(device);
  bind_constructors<Backend>(backend_class);
  backend_class.def_static("set_collective_tag", [](int tag) { Backend::collective_tag = tag; })
      .def_static("take_shorter_messages", [] { Backend::takes_shorter_messages = true; })
      .def_property_readonly("options", &Backend::options)
      .def_property_readonly("generation", &Backend::generation)
      .def("_set_default_timeout", &Backend::setTimeout, py::arg("timeout"), WithoutGil())
      .def("poll_pending", &Backend::poll_pending, WithoutGil())
      .def("_stragglers", &stragglers_of, WithoutGil())
      .def("label", [](Backend& backend) { return recorder::to_python(backend.label()); })
      .def(
          "get_error", [](Backend& backend) { return static_cast<int>(backend.getError()); },
          WithoutGil())
      // PyTorch calls this on the ranks outside a new group, which Shoal does not involve.
      .def("perform_nocolor_split",
           [](const Backend& /*backend*/, const py::object& /*device*/) {});

  py::class_<HcclBackend, Backend, c10::intrusive_ptr<HcclBackend>> hccl_class(module,
                                                                               "ProcessGroupHCCL");
  bind_constructors<HcclBackend>(hccl_class);
  hccl_class.def_static("set_logging", [](bool is_on) { HcclBackend::logs = is_on; })
      .def_static("register_ddp_timer", &shoal::pytorch::register_npu_ddp_timer)
      .def("configure", &HcclBackend::configure)
      .def_property_readonly("comm_name", &HcclBackend::comm_name)
      .def_property_readonly("is_used", &HcclBackend::is_used)
      .def("mark_used", &HcclBackend::mark_used)
      .def("share_with_c", &HcclBackend::share_with_c, WithoutGil())
      .def("reduce_scatter_tensor_uneven", &HcclBackend::reduce_scatter_uneven, WithoutGil())
      .def("all_gather_into_tensor_uneven", &HcclBackend::all_gather_uneven, WithoutGil());
  py::class_<HcclOptions, c10d::Backend::Options, c10::intrusive_ptr<HcclOptions>>(hccl_class,
                                                                                   "Options")
      .def(py::init([] { return c10::make_intrusive<HcclOptions>(); }))
      .def_readwrite("hccl_config", &HcclOptions::hccl_config);

  shoal::set_interrupt_check(&shoal::pytorch::check_interrupts);
  module.def("prepare_for_exit", &shoal::pytorch::prepare_for_exit, WithoutGil());

  module.def("configure_recorder", &recorder::configure);
  module.def("recorded_calls", py::overload_cast<bool>(&recorder::to_python));
  module.def("clear_recorder", &recorder::clear, WithoutGil());

  module.def("attach", &futures::attach);
  module.def("wait", [](const py::handle& future) {
    const futures::Pointer awaited = futures::from_python(future);
    const py::gil_scoped_release release;
    futures::wait(awaited);
  });
  module.def("track_joined", [](const py::handle& future, const py::list& parts) {
    std::vector<futures::Pointer> all;
    for (const py::handle& part : parts) all.push_back(futures::from_python(part));
    futures::track_joined(futures::from_python(future), all);
  });
  module.def("wait_after_backward", [](const py::handle& future) {
    futures::wait_after_backward(futures::from_python(future));
  });
  module.def("set_in_hook", &futures::set_in_hook);
}
