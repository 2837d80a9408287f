#include "engine/progress/thread_state.hpp"

namespace shoal::detail {
namespace {

std::atomic<bool> exits_inside_library{false};

// `exit` destroys its thread's thread-local objects before any static one. The plain end of a
// thread does so too, but only after its stack has unwound.
struct ExitSentinel {
  ~ExitSentinel() {
    if (this_thread_state.depth != 0) exits_inside_library = true;
  }
};

}  // namespace

void InLibrary::watch_exit() {
  thread_local const ExitSentinel sentinel;
  this_thread_state.watches_exit = true;
}

bool InLibrary::is_exiting() { return exits_inside_library; }

}  // namespace shoal::detail
