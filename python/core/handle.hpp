// The class shoal.Handle, and the lifetime of an asynchronous call's arrays.
#pragma once

#include <memory>
#include <vector>

#include "array_call.hpp"
#include "shoal/communicator.hpp"
#include "signatures.hpp"

namespace shoal::python {

class PendingCall;

// Where a communicator's asynchronous collectives write. Collectives run in order, but a staging is
// filled when its call is made, and must not miss an earlier result. The methods need the GIL.
class PendingOutputs {
 public:
  void add(const Handle& handle, const std::shared_ptr<PendingCall>& call);
  // Blocks until no earlier collective can still write to an array that `call` must pack.
  void wait_before_packing(const ArrayCall& call) const;

 private:
  struct Writer {
    Bounds bounds;
    Handle handle;
    std::weak_ptr<PendingCall> call;
  };
  std::vector<Writer> writers_;
};

// Starts the call, and returns its `shoal.Handle`.
PyObject* start_call(const Communicator& comm, PendingOutputs& outputs, const Arguments& arguments);

// Releases the arrays of calls that have ended since their handles were dropped. The threads that
// see them end cannot do it, since they may not wait for the GIL.
void release_ended_calls();

void bind_handle(PyObject* module);

}  // namespace shoal::python
