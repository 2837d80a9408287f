#include "engine/progress/callbacks.hpp"

#include <unistd.h>

#include <utility>

#include "base/log.hpp"
#include "support/thread.hpp"

namespace shoal::detail {

std::exception_ptr run_callback(const std::function<void()>& function) {
  const NoCancellation no_cancellation;
  const bool was_in_callback = std::exchange(this_thread_state.in_callback, true);
  std::exception_ptr thrown;
  try {
    function();
  } catch (...) {
    thrown = std::current_exception();
    // Only a thread's exit is an exception that C++ cannot hold.
    if (!thrown) {
      if (before_parking != nullptr) (*before_parking)();
      for (;;) pause();
    }
  }
  this_thread_state.in_callback = was_in_callback;
  return thrown;
}

void run_completion(const std::function<void(std::exception_ptr)>& callback,
                    const std::exception_ptr& error) {
  const std::exception_ptr thrown = run_callback([&] { callback(error); });
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const std::exception& exception) {
    warn("a completion callback threw: ", exception.what());
  } catch (...) {
    warn("a completion callback threw.");
  }
}

}  // namespace shoal::detail
