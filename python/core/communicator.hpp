// `shoal.init` and the class shoal.Communicator. See python/shoal/_core.pyi.
#pragma once

#include <Python.h>

namespace shoal::python {

// Also adds the classes that those return and raise. False, with an exception set, on failure.
bool bind_communicator(PyObject* module);

}  // namespace shoal::python
