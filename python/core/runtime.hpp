// References, errors, the GIL and signals, for code that uses CPython's API directly. The
// communicator does, since pybind11's dispatch would cost more than a small collective.
#pragma once

#include <Python.h>

#include <initializer_list>
#include <memory>
#include <string_view>

#include "shoal/error.hpp"

namespace shoal::python {

// Says that a Python exception is set on this thread.
struct PythonError {};

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Ref = std::unique_ptr<PyObject, Decref>;

// Owns the result of a function that returns a new reference, or null with an exception set.
inline Ref checked(PyObject* object) {
  if (object == nullptr) throw PythonError();
  return Ref(object);
}

inline bool is_given(PyObject* argument) { return argument != nullptr && argument != Py_None; }

// An argument of a call, as messages name it.
struct Argument {
  std::string_view call;
  std::string_view name;

  // Each throws "CALL: `NAME` WORDS.", as a `shoal.Error` or a TypeError.
  [[noreturn]] void refuse(ErrorCode code, std::initializer_list<std::string_view> words) const;
  [[noreturn]] void refuse_type(PyObject* value, std::string_view expected) const;

  int to_int(PyObject* value) const;
  Py_ssize_t to_index(PyObject* value) const;
  double to_seconds(PyObject* value) const;
  // The text lives as long as `value`.
  std::string_view to_text(PyObject* value) const;
  Ref to_tuple(PyObject* sequence) const;
};

// Sets the Python exception that stands for the C++ one being handled.
void set_python_error();

// The body of a function that Python calls.
template <class Body>
PyObject* guarded(const Body& body) {
  try {
    return body();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::exception&) {
    set_python_error();
    return nullptr;
  }
}

[[noreturn]] void sleep_for_ever();

// Once Python finalises, it ends any other thread that asks for the GIL by unwinding its stack. Our
// destructors would then run without the GIL, so the thread sleeps here instead. `action` may take
// the GIL, and must not throw.
template <class Action>
[[gnu::noinline]] void park_if_ended(const Action& action) {
  struct Guard {
    ~Guard() {
      if (!has_returned) sleep_for_ever();
    }
    bool has_returned = false;
  } guard;
  action();
  guard.has_returned = true;
}

// Releases the GIL for its lifetime. If the main thread blocks in Shoal meanwhile, Python's signal
// handlers run, and what they raise ends the wait with a `PythonError`.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState*& released_;
};

template <class Action>
auto without_gil(const Action& action) {
  const WithoutGil released;
  return action();
}

// CPython's tables store every kind of method as one type.
template <class Function>
PyCFunction as_method(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// Adds a final class that only C++ can instantiate. `name` and the tables must live for ever.
PyTypeObject* add_class(PyObject* module, const char* name, const char* doc, std::size_t size,
                        destructor destroy, PyMethodDef* methods, PyGetSetDef* properties);
// Frees an instance of such a class, once its C++ members have been destroyed.
void free_instance(PyObject* self);

// Adds `Error`, and connects Python's signal handlers to Shoal's waits.
void bind_runtime(PyObject* module);

}  // namespace shoal::python
