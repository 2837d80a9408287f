#include "call_key.hpp"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace shoal::pytorch::call_cache {

namespace py = pybind11;

namespace {

// Each argument's words start with one of these.
enum class Argument : std::uint8_t { integer, real, fraction, tuple, list, slice, device, tensor };

}  // namespace

// Never destroyed, as the interpreter would be gone by then.
Names& names() {
  static Names& shared = *new Names;
  return shared;
}

CallKey::CallKey(py::handle function, py::handle args, py::handle kwargs)
    : usable_(add_modes() && add_identity(function) && add(args.ptr()) && add_keywords(kwargs) &&
              !operands_.empty()) {}

template <class... Words>
bool CallKey::add_words(Words... words) {
  for (const std::int64_t word : {static_cast<std::int64_t>(words)...}) {
    words_.push_back(word);
    hash_ = (std::rotl(hash_, 23) ^ static_cast<std::uint64_t>(word)) * 0x9e3779b97f4a7c15;
  }
  return true;
}

bool CallKey::add_identity(py::handle value) {
  identities_.push_back(value);
  // An address differs from every `Argument`, so it needs none before it.
  return add_words(reinterpret_cast<std::intptr_t>(value.ptr()));
}

// A mode or a tracer must see the same operators whether or not a call is cached.
bool CallKey::add_modes() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  if (keys.included_.has(c10::DispatchKey::Python) ||
      keys.included_.has(c10::DispatchKey::Tracer) || at::impl::torch_function_mode_enabled() ||
      at::impl::PythonTorchFunctionTLS::get_disabled_state() != at::impl::ENABLED) {
    return false;
  }
  PyObject* policy = nullptr;
  if (PyContextVar_Get(names().policy.ptr(), nullptr, &policy) != 0) throw py::error_already_set();
  const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  add_words(keys.included_.raw_repr(), keys.excluded_.raw_repr(),
            2 * static_cast<int>(autograd.get_grad_mode()) +
                static_cast<int>(autograd.get_fw_grad_mode()));
  if (!keys.excluded_.has_all(c10::autocast_dispatch_keyset)) {
    for (const at::DeviceType device : {at::kCPU, at::kCUDA, at::kXPU, at::kPrivateUse1}) {
      add_words(at::autocast::get_autocast_dtype(device));
    }
  }
  return add_identity(checked(policy));
}

bool CallKey::add_keywords(py::handle kwargs) {
  if (!kwargs || kwargs.is_none()) return true;
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t place = 0; PyDict_Next(kwargs.ptr(), &place, &name, &value) != 0;) {
    if (!add_identity(name) || !add(value)) return false;
  }
  return true;
}

bool CallKey::add(PyObject* value) {
  if (py::type::handle_of(value).is(names().dist_tensor)) return add_dist_tensor(value);
  if (PyLong_CheckExact(value)) {
    int overflow = 0;
    return add_words(Argument::integer, PyLong_AsLongLongAndOverflow(value, &overflow)) &&
           overflow == 0;
  }
  if (PyTuple_Check(value) || PyList_CheckExact(value)) {
    PyObject** items = PySequence_Fast_ITEMS(value);
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(value);
    return add_words(PyTuple_Check(value) ? Argument::tuple : Argument::list, count) &&
           std::all_of(items, items + count, [&](PyObject* item) { return add(item); });
  }
  if (THPVariable_CheckExact(value)) {
    // Tags sample the values of plain integers.
    const at::Tensor& plain = THPVariable_Unpack(value);
    return !c10::isIntegralType(plain.scalar_type(), /*includeBool=*/false) && add_tensor(plain);
  }
  if (PyFloat_CheckExact(value)) {
    // Fractions, such as an optimiser's step size, all plan and tag alike.
    const double number = PyFloat_AS_DOUBLE(value);
    if (std::isfinite(number) && number != std::trunc(number)) return add_words(Argument::fraction);
    return add_words(Argument::real, std::bit_cast<std::int64_t>(number));
  }
  if (PySlice_Check(value)) {
    const auto* range = reinterpret_cast<PySliceObject*>(value);
    return add_words(Argument::slice) && add(range->start) && add(range->stop) && add(range->step);
  }
  if (THPDevice_Check(value)) {
    const at::Device& where = reinterpret_cast<THPDevice*>(value)->device;
    // Without an index, an accelerator means whichever is current.
    return add_words(Argument::device, where.type(), where.index()) &&
           (where.is_cpu() || where.has_index());
  }
  return (value == Py_None || value == Py_Ellipsis || PyBool_Check(value) ||
          PyUnicode_CheckExact(value) || THPDtype_Check(value) || THPMemoryFormat_Check(value)) &&
         add_identity(value);
}

// One pass over the few attributes is quicker than looking each of them up. Python interns
// their names.
bool CallKey::add_dist_tensor(PyObject* value) {
  const Names& known = names();
  const py::object attributes = checked(PyObject_GenericGetDict(value, nullptr));
  Operand operand{.tensor = value, .local = {}, .tags = {}};
  PyObject* spec = nullptr;
  PyObject* reduces_products = Py_False;
  PyObject* name = nullptr;
  PyObject* item = nullptr;
  for (Py_ssize_t place = 0; PyDict_Next(attributes.ptr(), &place, &name, &item) != 0;) {
    if (name == known.local.ptr()) {
      operand.local = py::reinterpret_borrow<py::object>(item);
    } else if (name == known.spec.ptr()) {
      spec = item;
    } else if (name == known.tags.ptr()) {
      operand.tags = py::reinterpret_borrow<py::object>(item);
    } else if (name == known.reduces_products.ptr()) {
      reduces_products = item;
    } else if (name == known.view_source.ptr() && item != Py_None) {
      return false;
    }
  }
  if (!operand.local || spec == nullptr || !operand.tags ||
      !THPVariable_CheckExact(operand.local.ptr()) || THPVariable_Unpack(value).requires_grad()) {
    return false;
  }
  operands_.push_back(std::move(operand));
  return add_identity(spec) && add_identity(reduces_products) &&
         add_tensor(THPVariable_Unpack(operands_.back().local.ptr()));
}

bool CallKey::add_tensor(const at::Tensor& value) {
  if (value.layout() != at::kStrided || value.is_nested() || value._fw_grad(0).defined())
    return false;
  tensors_.push_back(&value);
  add_words(Argument::tensor, value.key_set().raw_repr(), value.scalar_type(),
            value.device().index(), value.requires_grad(), value.dim());
  for (const std::int64_t size : value.sizes()) add_words(size);
  for (const std::int64_t stride : value.strides()) add_words(stride);
  return true;
}

}  // namespace shoal::pytorch::call_cache
