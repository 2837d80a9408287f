// The Python module. PyTorch has already bound every method that a backend overrides.
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.hpp"
#include "completers.hpp"

PYBIND11_MODULE(shoal_adapter, module) {
  namespace py = pybind11;
  using shoal::pytorch::Backend;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "ProcessGroupShoal")
      .def_static("start", &Backend::start, WithoutGil())
      .def_static("derive", &Backend::derive, WithoutGil())
      .def_static("set_collective_tag", [](int tag) { Backend::collective_tag = tag; })
      .def("fuse", &Backend::fuse, WithoutGil())
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def(
          "get_error", [](Backend& backend) { return static_cast<int>(backend.getError()); },
          WithoutGil())
      // PyTorch calls this on the ranks outside a new group, which Shoal does not involve.
      .def("perform_nocolor_split",
           [](const Backend& /*backend*/, const py::object& /*device*/) {});
  module.def("close_completers", &shoal::pytorch::completers::close, WithoutGil());
}
