#include "handle.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <iterator>
#include <mutex>
#include <utility>

namespace shoal::python {

// Shared by a handle and by the call's callbacks, so that the arrays outlive both.
class PendingCall : public ArrayCall {
 public:
  using ArrayCall::ArrayCall;

  // A wait may return before the call's callback has run, so whichever comes first unpacks.
  void unpack_once() {
    if (!must_unpack()) return;
    const std::lock_guard lock(mutex_);
    if (!std::exchange(is_unpacked_, true)) unpack();
  }

  PendingCall* next_ended = nullptr;

 private:
  std::mutex mutex_;
  bool is_unpacked_ = false;
};

namespace {

// A stack without a lock, which a fork therefore cannot leave locked.
std::atomic<PendingCall*> ended_calls{nullptr};

void retire(PendingCall* call) {
  call->next_ended = ended_calls.load();
  while (!ended_calls.compare_exchange_weak(call->next_ended, call)) {
  }
}

struct HandleState {
  Handle handle;
  std::shared_ptr<PendingCall> call;
  bool has_ended = false;  // Set once the arrays have been released.
  bool has_completed = false;
};

struct HandleObject {
  PyObject base;
  HandleState state;
};

PyTypeObject* handle_class = nullptr;

HandleState& state_of(PyObject* self) { return reinterpret_cast<HandleObject*>(self)->state; }

// Keeps the arrays until the call has ended, and delivers its result even if nobody waits.
void finish_in_background(const HandleState& state) {
  state.handle.then([call = state.call](const std::exception_ptr& error) {
    if (!error) call->unpack_once();
  });
}

// Also true in a forked child, where the call is the parent's and touches no memory.
bool has_failed(const Handle& handle) {
  const WithoutGil released;
  try {
    handle.test();
    return false;
  } catch (const Error&) {
    return true;
  }
}

void release_arrays(HandleState& state) {
  state.has_ended = true;
  state.call->close();
  release_ended_calls();
}

// Returns whether the call has completed within `seconds`. Throws its error, if any.
bool wait_for(HandleState& state, double seconds) {
  try {
    const WithoutGil released;
    const std::chrono::duration<double> limit(seconds);
    if (!(seconds == 0 ? state.handle.test() : state.handle.wait_for(limit))) return false;
    state.call->unpack_once();
  } catch (const Error&) {
    // The wait itself may have been refused, while the call goes on.
    if (has_failed(state.handle)) release_arrays(state);
    throw;
  }
  state.has_completed = true;
  release_arrays(state);
  return true;
}

PyObject* wait(PyObject* self, PyObject* values, PyObject* keywords) {
  return guarded([&] {
    static const char* names[] = {"timeout", nullptr};
    PyObject* timeout = nullptr;
    if (PyArg_ParseTupleAndKeywords(values, keywords, "|O:wait", const_cast<char**>(names),
                                    &timeout) == 0) {
      throw PythonError();
    }
    const Argument argument{"wait", "timeout"};
    const double seconds = is_given(timeout) ? argument.to_seconds(timeout) : HUGE_VAL;
    return PyBool_FromLong(wait_for(state_of(self), seconds));
  });
}

PyObject* test(PyObject* self, PyObject* /*none*/) {
  return guarded([&] { return PyBool_FromLong(wait_for(state_of(self), 0)); });
}

PyObject* cancel(PyObject* self, PyObject* /*none*/) {
  return guarded([&] {
    HandleState& state = state_of(self);
    const bool is_cancelled = without_gil([&] { return state.handle.cancel(); });
    if (is_cancelled && has_failed(state.handle)) release_arrays(state);
    return PyBool_FromLong(is_cancelled);
  });
}

PyObject* source(PyObject* self, void* /*none*/) {
  const HandleState& state = state_of(self);
  if (!state.has_completed || state.call->source() == any_source) Py_RETURN_NONE;
  return PyLong_FromLong(state.call->source());
}

void destroy_handle(PyObject* self) {
  HandleState& state = state_of(self);
  // The handle may hold the last copy of its communicator, whose destruction can block.
  without_gil([&] {
    try {
      if (!state.has_ended) finish_in_background(state);
    } catch (const Error&) {
      // This is a forked child.
    } catch (const std::bad_alloc&) {
      // The call may still use its arrays, so they are never released.
      new (&state.call) std::shared_ptr<PendingCall>();
    }
    state.~HandleState();
  });
  free_instance(self);
  release_ended_calls();
}

PyMethodDef handle_methods[] = {
    {"wait", as_method(wait), METH_VARARGS | METH_KEYWORDS,
     "wait($self, /, timeout=None)\n--\n\n"
     "Blocks until the call has completed, and raises its error if it has failed.\n\n"
     "Returns False if `timeout` seconds pass first. The call then continues."},
    {"test", test, METH_NOARGS,
     "test($self, /)\n--\n\nWhether the call has completed. Raises its error if it has failed."},
    {"cancel", cancel, METH_NOARGS,
     "cancel($self, /)\n--\n\nEnds a send or receive that is unmatched, and returns whether it "
     "was."},
    {}};

PyGetSetDef handle_properties[] = {
    {"source", source, nullptr,
     "A receive's sender, once `wait` or `test` has returned True. Otherwise None.", nullptr},
    {}};

}  // namespace

void PendingOutputs::add(const Handle& handle, const std::shared_ptr<PendingCall>& call) {
  if (detail::is_point_to_point(call->call().collective)) return;
  if (writers_.size() == writers_.capacity()) {
    std::erase_if(writers_, [](const Writer& each) { return each.call.expired(); });
    writers_.reserve(2 * writers_.size() + 1);
  }
  writers_.push_back({call->output_bounds(), handle, call});
}

void PendingOutputs::wait_before_packing(const ArrayCall& call) const {
  for (const Staging* staging : call.packed()) {
    if (staging == nullptr || detail::is_point_to_point(call.call().collective)) continue;
    // Copied, since other threads may add writers during the waits.
    std::vector<Writer> earlier;
    std::ranges::copy_if(
        writers_, std::back_inserter(earlier),
        [own = staging->bounds()](const Writer& each) { return each.bounds.overlaps(own); });
    without_gil([&] {
      for (const Writer& each : earlier) {
        each.handle.wait();
        if (const auto writer = each.call.lock()) writer->unpack_once();
      }
    });
  }
}

PyObject* start_call(const Communicator& comm, PendingOutputs& outputs,
                     const Arguments& arguments) {
  release_ended_calls();
  Ref self = checked(handle_class->tp_alloc(handle_class, 0));
  HandleState& state = *new (&state_of(self.get())) HandleState{{}, {}, /*has_ended=*/true};
  state.call = {new PendingCall(arguments, comm.rank(), comm.size()), retire};
  outputs.wait_before_packing(*state.call);
  without_gil([&] {
    state.call->pack();
    state.handle = comm.async().run(state.call->call());
    state.has_ended = false;
    // So that a later collective finds the result in place, as it does without a staging.
    if (state.call->must_unpack()) finish_in_background(state);
  });
  outputs.add(state.handle, state.call);
  return self.release();
}

void release_ended_calls() {
  if (ended_calls.load(std::memory_order_relaxed) == nullptr) return;
  for (PendingCall* call = ended_calls.exchange(nullptr); call != nullptr;) {
    delete std::exchange(call, call->next_ended);
  }
}

void bind_handle(PyObject* module) {
  const char* doc = "An asynchronous call, which goes on even if its handle is dropped.";
  handle_class = add_class(module, "shoal.Handle", doc, sizeof(HandleObject), destroy_handle,
                           handle_methods, handle_properties);
}

}  // namespace shoal::python
