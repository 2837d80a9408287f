#include "call_cache.hpp"

#include <ATen/ops/add.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/neg.h>
#include <ATen/ops/silu.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "call_key.hpp"
#include "direct.hpp"
#include "operators.hpp"

namespace shoal::pytorch {
namespace call_cache {

namespace py = pybind11;

namespace {

// How a call is repeated.
enum class Replay : std::uint8_t {
  operand,   // Its first operand is the result.
  view,      // Its result is a view of the first operand, at the same relative place.
  local,     // The function runs on the local tensors.
  in_place,  // The same, and the first operand is the result.
};

// The commonest functions, which are called without having torch parse their arguments again.
using Kernel = at::Tensor (*)(c10::ArrayRef<const at::Tensor*> tensors, at::IntArrayRef numbers);

Kernel kernel_named(const std::string& name) {
  using Tensors = c10::ArrayRef<const at::Tensor*>;
  using Numbers = at::IntArrayRef;
  static const std::map<std::string, Kernel> kernels = {
      {"add", [](Tensors x, Numbers) { return at::add(*x[0], *x[1]); }},
      {"mul", [](Tensors x, Numbers) { return at::mul(*x[0], *x[1]); }},
      {"neg", [](Tensors x, Numbers) { return at::neg(*x[0]); }},
      {"silu", [](Tensors x, Numbers) { return at::silu(*x[0]); }},
      {"linear",
       [](Tensors x, Numbers) {
         return x.size() == 2 ? at::linear(*x[0], *x[1]) : at::linear(*x[0], *x[1], *x[2]);
       }},
      {"cat",
       [](Tensors x, Numbers dim) {
         return at::cat({*x[0], *x[1]}, dim[0]);
       }},
      {"view", [](Tensors x, Numbers shape) { return x[0]->view(shape); }}};
  return kernels.at(name);
}

// An all-reduce that makes the local result the whole one.
struct Sum {
  c10::weak_intrusive_ptr<Backend> backend;
  std::int64_t membership_changes = 0;
  std::uint64_t tag = 0;  // It is mixed with the result's.
};

struct Entry {
  std::vector<std::int64_t> key;
  std::vector<py::object> identities;  // The key holds their addresses.
  Replay replay = Replay::local;
  Kernel kernel = nullptr;
  c10::SmallVector<std::int64_t, 4> numbers;  // The kernel's.
  at::Tensor prototype;                       // The result's wrapper, without its Python object.
  py::dict attributes;                        // The result's, of which only the spec is set.
  c10::SmallVector<std::int64_t, 5> local_sizes;
  c10::SmallVector<std::int64_t, 5> local_strides;
  std::int64_t local_offset = 0;
  std::uint64_t call_tag = 0;
  bool counted = false;
  py::object finish;       // None, or a function whose result replaces the result.
  std::optional<Sum> sum;  // Does the work of `finish`.
};

// Everything is used under the GIL.
struct State {
  py::object dispatch;
  py::object functions;
  py::object unknown_tags;
  py::object own;
  std::uint64_t max_counts = 1;
  std::string advice;  // For the error of a collective.
  // A call may release the GIL, so it shares the ownership of its entry.
  std::unordered_map<std::uint64_t, std::shared_ptr<const Entry>> entries;
};

// Never destroyed, as the interpreter would be gone by then.
State& state() {
  static State& shared = *new State;
  return shared;
}

void set_item(const py::object& dict, py::handle key, py::handle value) {
  if (PyDict_SetItem(dict.ptr(), key.ptr(), value.ptr()) != 0) throw py::error_already_set();
}

// These two give the same as `mix` and `result_tags` in tags.py, since a call may be cached on only
// some of the ranks.
std::uint64_t mix(std::uint64_t tag, std::uint64_t other) {
  const std::uint64_t product = (tag * 0x9e3779b97f4a7c15 + other) & ((1ULL << 60) - 1);
  return product ^ (product >> 29);
}

std::uint64_t result_tag(const Entry& entry, const CallKey& key) {
  const State& shared = state();
  std::uint64_t tag = entry.call_tag;
  for (const CallKey::Operand& operand : key.operands()) {
    tag = mix(tag,
              PyLong_AsUnsignedLongLongMask(PyDict_GetItem(operand.tags.ptr(), shared.own.ptr())));
  }
  if (!entry.counted) return tag;
  const py::object& counts = key.operands()[0].tags;
  const py::int_ slot(tag % shared.max_counts);
  PyObject* before = PyDict_GetItem(counts.ptr(), slot.ptr());
  const std::uint64_t count = before == nullptr ? 1 : PyLong_AsUnsignedLongLongMask(before) + 1;
  set_item(counts, slot, py::int_(count));
  return mix(tag, count);
}

// A tensor with no memory that shares the storage of `like`, which nothing may read.
at::Tensor wrapper_like(const at::Tensor& like) {
  const c10::TensorImpl& source = *like.unsafeGetTensorImpl();
  at::Tensor wrapper = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(source.unsafe_storage()), source.key_set(), source.dtype());
  wrapper.unsafeGetTensorImpl()->set_sizes_contiguous(source.sizes());
  return wrapper;
}

py::object wrap(const Entry& entry, const CallKey& key, const py::object& local) {
  const at::Tensor wrapper = wrapper_like(entry.prototype);
  wrapper.unsafeGetTensorImpl()->set_python_dispatch(true);
  py::object result = checked(
      THPVariable_Wrap(wrapper, reinterpret_cast<PyTypeObject*>(names().dist_tensor.ptr())));
  // Copying a small dictionary is quicker than filling a new one.
  const py::object tags = checked(PyDict_Copy(state().unknown_tags.ptr()));
  set_item(tags, state().own, py::int_(result_tag(entry, key)));
  const py::object attributes = checked(PyDict_Copy(entry.attributes.ptr()));
  set_item(attributes, names().local, local);
  set_item(attributes, names().tags, tags);
  if (PyObject_GenericSetDict(result.ptr(), attributes.ptr(), nullptr) != 0) {
    throw py::error_already_set();
  }
  return result;
}

// Replaces the DistTensors in an argument with their local tensors.
py::object localized(py::handle value) {
  if (py::type::handle_of(value).is(names().dist_tensor)) return value.attr(names().local);
  if (!PyTuple_Check(value.ptr()) && !PyList_CheckExact(value.ptr())) {
    return py::reinterpret_borrow<py::object>(value);
  }
  const Py_ssize_t count = PySequence_Fast_GET_SIZE(value.ptr());
  py::object items = checked(PyTuple_New(count));
  for (Py_ssize_t index = 0; index < count; ++index) {
    PyTuple_SET_ITEM(items.ptr(), index,
                     localized(PySequence_Fast_GET_ITEM(value.ptr(), index)).release().ptr());
  }
  return items;
}

py::object call_function(py::handle function, py::handle args, py::handle kwargs) {
  py::object named;
  if (kwargs && !kwargs.is_none()) {
    named = py::dict();
    for (const auto& item : py::reinterpret_borrow<py::dict>(kwargs)) {
      set_item(named, item.first, localized(item.second));
    }
  }
  return checked(PyObject_Call(function.ptr(), localized(args).ptr(), named.ptr()));
}

py::object call_kernel(const Entry& entry, const CallKey& key) {
  at::Tensor result;
  {
    const py::gil_scoped_release release;
    result = entry.kernel(key.tensors(), entry.numbers);
  }
  return checked(THPVariable_Wrap(std::move(result)));
}

// Returns null if the local call fails or gives something else than it did. The handler then runs,
// and reports any error to the other ranks.
py::object run_locally(const Entry& entry, const CallKey& key, py::handle function, py::handle args,
                       py::handle kwargs) {
  py::object local;
  try {
    local =
        entry.kernel != nullptr ? call_kernel(entry, key) : call_function(function, args, kwargs);
  } catch (const c10::Error&) {
    return {};
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError) && !error.matches(PyExc_IndexError)) throw;
    return {};
  }
  if (entry.replay == Replay::in_place) return local;
  // A short shard may be contiguous where the whole is not, and must then be copied all the same.
  if (!THPVariable_CheckExact(local.ptr()) || local.is(key.operands()[0].local)) return {};
  // The default type, and the device that a name such as "cuda" means, are not in the key.
  const at::Tensor& made = THPVariable_Unpack(local.ptr());
  const bool alike =
      made.dtype() == entry.prototype.dtype() && made.device() == entry.prototype.device();
  return alike ? local : py::object();
}

void reduce(Backend& backend, const py::object& local, std::uint64_t tag) {
  try {
    const py::gil_scoped_release release;
    sum_in_place(backend, THPVariable_Unpack(local.ptr()), static_cast<int>(tag % 0x7FFFFFFF + 1));
  } catch (c10::DistError& error) {
    error.add_context(state().advice);
    throw;
  }
}

// Returns null if the call is not cached.
py::object replay(py::handle function, py::handle args, py::handle kwargs) {
  const CallKey key(function, args, kwargs);
  if (!key.usable()) return {};
  const auto found = state().entries.find(key.hash());
  if (found == state().entries.end()) return {};
  const std::shared_ptr<const Entry> entry = found->second;
  const CallKey::Operand& first = key.operands()[0];
  // Tensors with no tag of their own share one dictionary, in which nothing may be counted.
  if (!std::ranges::equal(entry->key, key.words()) || first.tags.is(state().unknown_tags))
    return {};
  c10::intrusive_ptr<Backend> backend;
  if (entry->sum) {
    backend = entry->sum->backend.lock();
    if (!backend || entry->sum->membership_changes != Backend::membership_changes) return {};
  }

  auto result = py::reinterpret_borrow<py::object>(first.tensor);
  if (entry->replay == Replay::view) {
    const at::Tensor& base = THPVariable_Unpack(first.local.ptr());
    at::Tensor view = base.as_strided(entry->local_sizes, entry->local_strides,
                                      base.storage_offset() + entry->local_offset);
    result = wrap(*entry, key, checked(THPVariable_Wrap(std::move(view))));
  } else if (entry->replay != Replay::operand) {
    py::object local = run_locally(*entry, key, function, args, kwargs);
    if (!local) return {};
    if (entry->sum) {
      reduce(*backend, local, mix(result_tag(*entry, key), entry->sum->tag));
      return local;
    }
    if (entry->replay == Replay::local) result = wrap(*entry, key, local);
  }
  if (entry->finish.is_none()) return result;
  return checked(PyObject_CallOneArg(entry->finish.ptr(), result.ptr()));
}

void clear() {
  // Destroying an entry runs Python code, which may use the cache.
  std::exchange(state().entries, {});
}

// `how` is a `Recipe` of call_cache.py.
void add(py::handle function, py::handle args, py::handle kwargs, py::handle result,
         py::handle how) {
  constexpr std::size_t max_entries = 4096;
  const CallKey key(function, args, kwargs);
  if (!key.usable()) return;
  const auto entry = std::make_shared<Entry>();
  entry->key.assign(key.words().begin(), key.words().end());
  for (const py::handle each : key.identities()) {
    entry->identities.push_back(py::reinterpret_borrow<py::object>(each));
  }
  const py::object part = result.attr(names().local);
  const at::Tensor& local = THPVariable_Unpack(part.ptr());
  entry->prototype = wrapper_like(THPVariable_Unpack(result.ptr()));
  entry->attributes[names().local] = py::none();
  entry->attributes[names().tags] = py::none();
  entry->attributes[names().spec] = result.attr(names().spec);
  entry->local_sizes.assign(local.sizes().begin(), local.sizes().end());
  entry->local_strides.assign(local.strides().begin(), local.strides().end());
  entry->local_offset =
      local.storage_offset() - THPVariable_Unpack(key.operands()[0].local.ptr()).storage_offset();
  entry->replay = how.attr("replay").cast<Replay>();
  entry->call_tag = how.attr("call_tag").cast<std::uint64_t>();
  entry->counted = how.attr("counted").cast<bool>();
  entry->finish = how.attr("finish");
  if (const py::object kernel = how.attr("kernel"); !kernel.is_none()) {
    const auto [name, numbers] = kernel.cast<std::pair<std::string, std::vector<std::int64_t>>>();
    entry->kernel = kernel_named(name);
    entry->numbers.assign(numbers.begin(), numbers.end());
  }
  if (const py::object sum = how.attr("sum"); !sum.is_none()) {
    const auto [group, tag] = sum.cast<std::pair<py::object, std::uint64_t>>();
    if (const auto backend = direct_backend(part, group)) {
      entry->sum = Sum{c10::weak_intrusive_ptr<Backend>(backend), Backend::membership_changes, tag};
    }
  }
  if (state().entries.size() >= max_entries) clear();
  std::shared_ptr<const Entry> replaced = entry;
  state().entries[key.hash()].swap(replaced);
}

// `__torch_function__(cls, function, types, args, kwargs)`, of which the last two are optional.
PyObject* torch_function(PyObject* /*module*/, PyObject* const* given, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  if (count >= 4 && PySet_Contains(state().functions.ptr(), given[1]) == 1) {
    py::object result = replay(given[1], given[3], count > 4 ? given[4] : nullptr);
    if (result) return result.release().ptr();
  }
  if (PyErr_Occurred() != nullptr) return nullptr;
  return PyObject_Vectorcall(state().dispatch.ptr(), given, count, nullptr);
  END_HANDLE_TH_ERRORS
}

// `replay(function, args)`, which returns None if the call is not cached.
PyObject* call_replay(PyObject* /*module*/, PyObject* const* given, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 2 && PyTuple_CheckExact(given[1]),
                   "replay takes a function and a tuple.");
  if (py::object result = replay(given[0], given[1], nullptr)) return result.release().ptr();
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

// A method that looks in the cache before torch parses its arguments. `functions` holds the one
// that torch would pass to `__torch_function__`, and the inherited method.
PyObject* method(PyObject* functions, PyObject* args, PyObject* kwargs) {
  HANDLE_TH_ERRORS
  if (py::object result = replay(PyTuple_GET_ITEM(functions, 0), args, kwargs)) {
    return result.release().ptr();
  }
  return PyObject_Call(PyTuple_GET_ITEM(functions, 1), args, kwargs);
  END_HANDLE_TH_ERRORS
}

template <class Function>
PyCFunction as_c_function(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

void add_method(const py::str& name, py::handle dispatched, py::handle inherited) {
  static PyMethodDef definition = {"method", as_c_function(&method), METH_VARARGS | METH_KEYWORDS,
                                   nullptr};
  const py::object function =
      checked(PyCFunction_New(&definition, py::make_tuple(dispatched, inherited).ptr()));
  // Setting `__getitem__` also fills this slot, and torch would then take a tensor for a sequence.
  ssizeargfunc& item =
      reinterpret_cast<PyTypeObject*>(names().dist_tensor.ptr())->tp_as_sequence->sq_item;
  const ssizeargfunc before = item;
  py::setattr(names().dist_tensor, name, checked(PyInstanceMethod_New(function.ptr())));
  item = before;
}

}  // namespace
}  // namespace call_cache

void bind_call_cache(pybind11::module_& module) {
  namespace py = pybind11;
  using call_cache::Replay;
  py::enum_<Replay>(module, "Replay", py::module_local())
      .value("operand", Replay::operand)
      .value("view", Replay::view)
      .value("local", Replay::local)
      .value("in_place", Replay::in_place);
  module.def("configure", [](const py::kwargs& given) {
    call_cache::names().dist_tensor = given["dist_tensor"];
    call_cache::names().policy = given["policy"];
    call_cache::State& state = call_cache::state();
    state.dispatch = given["dispatch"];
    state.functions = given["functions"].cast<py::set>();
    state.unknown_tags = given["unknown_tags"];
    state.own = given["own"];
    state.max_counts = given["max_counts"].cast<std::uint64_t>();
    state.advice = given["advice"].cast<std::string>();
  });
  module.def("add", &call_cache::add);
  module.def("clear", &call_cache::clear);
  module.def("add_method", &call_cache::add_method);
  static PyMethodDef functions[] = {
      {"torch_function", call_cache::as_c_function(&call_cache::torch_function), METH_FASTCALL,
       nullptr},
      {"replay", call_cache::as_c_function(&call_cache::call_replay), METH_FASTCALL, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw py::error_already_set();
}

}  // namespace shoal::pytorch
