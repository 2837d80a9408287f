// Runs users' callbacks. One may run inside an unrelated wait, or ahead of work that it might wait
// for, so it must not block. This enforces that.
#pragma once

#include <exception>
#include <functional>

#include "engine/progress/thread_state.hpp"

namespace shoal::detail {

[[noreturn]] void refuse_to_block();
inline void check_may_block(const ThreadState& thread = this_thread_state) {
  if (thread.in_callback) refuse_to_block();
}

// Returns what the function throws. If it ends the thread, as Python does to a thread that takes
// the GIL at exit, the thread sleeps for ever ("is parked"), since it cannot unwind through the
// engine.
std::exception_ptr run_callback(const std::function<void()>& function);

// The thread that happens to run a callback has no use for its exception, so that becomes a
// warning.
void run_completion(const std::function<void(std::exception_ptr)>& callback,
                    const std::exception_ptr& error);

// Called on this thread just before it is parked.
inline thread_local std::function<void()>* before_parking = nullptr;

}  // namespace shoal::detail
