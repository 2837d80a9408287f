#include "runtime.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <string>
#include <utility>

#include "shoal/interrupt_override.hpp"

namespace shoal::python {
namespace {

PyObject* error_class = nullptr;

// Not null while this thread is inside a `WithoutGil`.
thread_local PyThreadState* released_state = nullptr;

const char* name_of(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_argument: return "invalid_argument";
    case ErrorCode::unsupported: return "unsupported";
    case ErrorCode::mismatch: return "mismatch";
    case ErrorCode::timeout: return "timeout";
    case ErrorCode::peer_died: return "peer_died";
    case ErrorCode::peer_left: return "peer_left";
    case ErrorCode::aborted: return "aborted";
    case ErrorCode::forked: return "forked";
    case ErrorCode::cancelled: return "cancelled";
    case ErrorCode::system: break;
  }
  return "system";
}

void set_error(const Error& error) {
  // A message may quote a setting or a truncated name, which need not be UTF-8.
  const std::string_view what = error.what();
  const Ref message(PyUnicode_DecodeUTF8(what.data(), what.size(), "replace"));
  const Ref instance(message ? PyObject_CallOneArg(error_class, message.get()) : nullptr);
  const Ref code(instance ? PyUnicode_FromString(name_of(error.code())) : nullptr);
  if (code && PyObject_SetAttrString(instance.get(), "code", code.get()) == 0) {
    PyErr_SetObject(error_class, instance.get());
  }
}

std::string sentence(const Argument& argument, std::initializer_list<std::string_view> words) {
  std::string text(argument.call);
  text.append(": `").append(argument.name).append("` ");
  for (const std::string_view each : words) text += each;
  return text + '.';
}

void take_gil(PyThreadState*& released) {
  park_if_ended([state = std::exchange(released, nullptr)] { PyEval_RestoreThread(state); });
}

// Python runs signal handlers only on the main thread. A handler may itself call Shoal.
bool run_signal_handlers() {
  if (released_state == nullptr || syscall(SYS_gettid) != getpid()) return false;
  take_gil(released_state);
  const bool has_raised = PyErr_CheckSignals() != 0;
  released_state = PyEval_SaveThread();
  if (has_raised) throw PythonError();
  return true;
}

}  // namespace

void Argument::refuse(ErrorCode code, std::initializer_list<std::string_view> words) const {
  throw Error(code, sentence(*this, words));
}

void Argument::refuse_type(PyObject* value, std::string_view expected) const {
  const std::string text =
      sentence(*this, {"must be ", expected, ", not ", Py_TYPE(value)->tp_name});
  PyErr_SetString(PyExc_TypeError, text.c_str());
  throw PythonError();
}

Py_ssize_t Argument::to_index(PyObject* value) const {
  if (PyIndex_Check(value) == 0) refuse_type(value, "an integer");
  // Saturates, so that the caller's check of the range also finds an overflow.
  const Py_ssize_t index = PyNumber_AsSsize_t(value, nullptr);
  if (index == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  return index;
}

int Argument::to_int(PyObject* value) const {
  const Py_ssize_t index = to_index(value);
  if (index < INT_MIN || index > INT_MAX) {
    refuse(ErrorCode::invalid_argument, {"does not fit in a signed integer of 32 bits"});
  }
  return static_cast<int>(index);
}

double Argument::to_seconds(PyObject* value) const {
  if (PyNumber_Check(value) == 0) refuse_type(value, "a number of seconds");
  const double seconds = PyFloat_AsDouble(value);
  if (seconds >= 0) return seconds;
  if (PyErr_Occurred() != nullptr) throw PythonError();
  refuse(ErrorCode::invalid_argument, {"is negative or NaN"});
}

std::string_view Argument::to_text(PyObject* value) const {
  if (!PyUnicode_Check(value)) refuse_type(value, "a string");
  Py_ssize_t length = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value, &length);
  if (text == nullptr) throw PythonError();
  return {text, static_cast<std::size_t>(length)};
}

Ref Argument::to_tuple(PyObject* sequence) const {
  if (PySequence_Check(sequence) == 0) refuse_type(sequence, "a sequence of integers");
  return checked(PySequence_Tuple(sequence));
}

void set_python_error() {
  try {
    throw;
  } catch (const Error& error) {
    set_error(error);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    set_error(Error(ErrorCode::system, error.what()));
  }
}

void sleep_for_ever() {
  for (;;) pause();
}

WithoutGil::WithoutGil() : released_(released_state) { released_ = PyEval_SaveThread(); }

WithoutGil::~WithoutGil() { take_gil(released_); }

PyTypeObject* add_class(PyObject* module, const char* name, const char* doc, std::size_t size,
                        destructor destroy, PyMethodDef* methods, PyGetSetDef* properties) {
  PyType_Slot slots[] = {{Py_tp_doc, const_cast<char*>(doc)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                         {Py_tp_methods, methods},
                         {properties != nullptr ? Py_tp_getset : 0, properties},
                         {}};
  PyType_Spec spec{name, static_cast<int>(size), 0,
                   Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE, slots};
  auto* type = reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release());
  if (PyModule_AddType(module, type) != 0) throw PythonError();
  return type;
}

void free_instance(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

void bind_runtime(PyObject* module) {
  const char* doc = "A failure in Shoal. Its `code` is a string that gives the kind.";
  error_class = PyErr_NewExceptionWithDoc("shoal.Error", doc, PyExc_RuntimeError, nullptr);
  if (PyModule_AddObjectRef(module, "Error", error_class) != 0) throw PythonError();
  set_interrupt_override(&run_signal_handlers);
}

}  // namespace shoal::python
