#pragma once

#include <pthread.h>

#include <csignal>
#include <system_error>
#include <thread>

#include "base/fail.hpp"
#include "base/limits.hpp"

namespace shoal::detail {

// A thread of the library's own, which takes none of the program's signals.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  try {
    std::thread thread([name, body = std::move(body)]() mutable {
      pthread_setname_np(pthread_self(), name);
      body();
    });
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return thread;
  } catch (const std::exception& error) {
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    fail(ErrorCode::system, "cannot start a thread: {}.{}", error.what(),
         describe_address_limits());
  }
}

}  // namespace shoal::detail
