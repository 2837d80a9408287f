// Runs users' callbacks. One may run inside an unrelated wait, or ahead of work that it might wait
// for, so it must not block. This enforces that.
#pragma once

#include <exception>
#include <functional>

#include "base/fail.hpp"
#include "engine/progress/thread_state.hpp"

namespace shoal::detail {

inline void check_may_block(const ThreadState& thread = this_thread_state) {
  if (!thread.in_callback) return;
  fail(ErrorCode::invalid_argument,
       "a completion callback or a stream's function may not block. Start an asynchronous call "
       "instead, or hand the work to another thread.");
}

// Returns what the function throws. If it ends the thread, as Python does to a thread that takes
// the GIL at exit, the thread cannot unwind through the engine, and is parked: it sleeps for ever.
std::exception_ptr run_callback(const std::function<void()>& function);

// What the callback throws becomes a warning: the thread that happens to run it has no use for it.
void run_completion(const std::function<void(std::exception_ptr)>& callback,
                    const std::exception_ptr& error);

// Called on this thread just before it is parked.
inline thread_local std::function<void()>* before_parking = nullptr;

}  // namespace shoal::detail
