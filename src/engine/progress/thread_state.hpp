// What the engine knows about the calling thread.
#pragma once

#include <atomic>

namespace shoal::detail {

struct ThreadState {
  int depth = 0;  // How many `InLibrary` scopes are open.
  bool in_callback = false;
  bool watches_exit = false;
};
inline constinit thread_local ThreadState this_thread_state;

// Marks a scope in which the thread may hold the engine's locks.
class InLibrary {
 public:
  InLibrary() {
    // Hides where the pointer came from. GCC would otherwise call `__tls_get_addr` for each use.
    asm("" : "+r"(thread_));
    if (!thread_->watches_exit) [[unlikely]]
      watch_exit();
    ++thread_->depth;
    // A signal handler may run at any instruction.
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }
  InLibrary(const InLibrary&) = delete;
  InLibrary& operator=(const InLibrary&) = delete;
  ~InLibrary() {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    --thread_->depth;
  }
  const ThreadState& thread() const { return *thread_; }

  // Whether a signal handler or a callback has called `exit` inside such a scope. Destructors must
  // then take no lock, since one that the thread held will never be released.
  static bool is_exiting();

 private:
  static void watch_exit();

  ThreadState* thread_ = &this_thread_state;
};

}  // namespace shoal::detail
