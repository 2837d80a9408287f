// Starts the library's own threads, and shields a stretch of code from signals or cancellation.
#pragma once

#include <pthread.h>

#include <csignal>
#include <string>
#include <thread>
#include <utility>

#include "shoal/error.hpp"

namespace shoal {
inline namespace support {

// Blocks the program's signals on this thread, and so on any thread that it starts meanwhile.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    // A fault must still reach the program's handler or debugger.
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

// Defers `pthread_cancel`, whose unwinding may not start in a destructor or under a spin lock.
class NoCancellation {
 public:
  NoCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  NoCancellation(const NoCancellation&) = delete;
  NoCancellation& operator=(const NoCancellation&) = delete;
  ~NoCancellation() { pthread_setcancelstate(before_, nullptr); }

 private:
  int before_ = 0;
};

// Starts a thread that takes none of the program's signals. `name` has at most 15 characters.
// If that fails, `describe_limits` may add the resource limit that is in the way to the `Error`.
template <class Body>
std::thread start_thread(const char* name, Body body, std::string (*describe_limits)() = nullptr) {
  const SignalsBlocked blocked;
  try {
    return std::thread([name, body = std::move(body)]() mutable {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::exception& error) {
    throw Error(ErrorCode::system, std::string("cannot start a thread: ") + error.what() + "." +
                                       (describe_limits != nullptr ? describe_limits() : ""));
  }
}

}  // namespace support
}  // namespace shoal
