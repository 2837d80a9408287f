// Tracks the futures that depend on Shoal's calls, so that their callbacks keep a place in the
// order of calls and Ctrl-C ends a wait for them. PyTorch's futures have no hook for either, so
// _futures.py routes their methods here. Only `attach` needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "work_state.hpp"

namespace shoal::pytorch::futures {

using Pointer = c10::intrusive_ptr<Future>;

// Records that `future` completes when `state` finishes.
void track(const Pointer& future, const StatePointer& state);
// Records that `future` completes with the last of `parts`.
void track_joined(const Pointer& future, const std::vector<Pointer>& parts);

// Replaces `method(future, callback)`, where `method` is `then` or `add_done_callback`. Callbacks
// with equal `code` are assumed to make the same kinds of call, which include those it "names".
pybind11::object attach(const pybind11::object& method, const pybind11::object& future,
                        const pybind11::object& callback, std::int64_t code, bool names_collective,
                        bool names_p2p);

// Returns when `future` has completed, or at once if it cannot depend on Shoal. Throws what a
// signal handler raises, after telling the peers.
void wait(const Pointer& future);

// DistributedDataParallel waits for its buckets at the end of the backward pass, in C++ code that
// ignores signals. This makes the pass `wait` for `future` just before.
void wait_after_backward(const Pointer& future);
// Brackets a DDP communication hook. The pass then waits only for the future that the hook returns.
void set_in_hook(bool is_in_hook);

Pointer from_python(const pybind11::handle& future);

}  // namespace shoal::pytorch::futures
