// Users' functions run on whichever thread gets to them: inside an unrelated wait, or ahead of work
// that they might wait for. So they may not block, and this enforces it.
#pragma once

#include <exception>
#include <functional>

#include "engine/progress/thread_state.hpp"

namespace shoal::detail {

[[noreturn]] void refuse_to_block();
inline void check_may_block(const ThreadState& thread = this_thread_state) {
  if (thread.in_callback) refuse_to_block();
}

// Returns what the function throws. If it ends the thread, as Python does to one that takes its
// lock at exit, the thread is parked instead, since it cannot unwind through the engine.
std::exception_ptr run_callback(const std::function<void()>& function);

// Whoever happens to run it has no use for its exception, so that becomes a warning.
void run_completion(const std::function<void(std::exception_ptr)>& callback,
                    const std::exception_ptr& error);

// Called on this thread just before it is parked.
inline thread_local std::function<void()>* before_parking = nullptr;

}  // namespace shoal::detail
