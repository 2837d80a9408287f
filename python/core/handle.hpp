// The class shoal.Handle, and the lifetime of an asynchronous call's arrays.
#pragma once

#include "shoal/communicator.hpp"
#include "signatures.hpp"

namespace shoal::python {

// Starts the call, and returns its `shoal.Handle`.
PyObject* start_call(const Communicator& comm, const Arguments& arguments);

// Releases the arrays of calls that have ended since their handles were dropped. The threads that
// see them end cannot do it, since they may not wait for the GIL.
void release_ended_calls();

void bind_handle(PyObject* module);

}  // namespace shoal::python
