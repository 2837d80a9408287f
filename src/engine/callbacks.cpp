#include "engine/callbacks.hpp"

#include <unistd.h>

#include <utility>

#include "base/fail.hpp"
#include "base/process.hpp"

namespace shoal::detail {

void refuse_to_block() {
  fail(ErrorCode::invalid_argument,
       "a completion callback or a stream's function may not block. Start an asynchronous call "
       "instead, or hand the work to another thread.");
}

std::exception_ptr run_callback(const std::function<void()>& function) {
  const NoCancellation no_cancellation;
  const bool was_in_callback = std::exchange(in_callback, true);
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
  in_callback = was_in_callback;
  return thrown;
}

}  // namespace shoal::detail
