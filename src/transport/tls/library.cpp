#include "transport/tls/library.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <thread>

#include "base/fail.hpp"
#include "base/process.hpp"
#include "support/clock.hpp"

namespace shoal::detail::tls {
namespace {

// They describe the process, as OpenSSL's own state does.
struct Users {
  std::atomic<int> count;
  std::atomic<int> forks_under_way;
  std::atomic<bool> has_cleaned_up;
};

Users& users() {
  static constinit Users self{};
  return self;
}

// It gives up, since a signal handler that exits or forks may have interrupted a user.
void wait_for_users() {
  const Clock::time_point deadline = deadline_after(Seconds(1));
  while (users().count != 0 && Clock::now() < deadline) std::this_thread::yield();
}

void pause_users() {
  ++users().forks_under_way;
  wait_for_users();
}

void resume_users() { --users().forks_under_way; }

void forget_users() { users().count = users().forks_under_way = 0; }

void stop_users() {
  users().has_cleaned_up = true;
  wait_for_users();
}

void* open_libssl() {
  void* const library = dlopen("libssl.so.3", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(ErrorCode::unsupported,
         "SHOAL_ENCRYPT=1: {}. Install OpenSSL 3 (libssl3 on Debian and Ubuntu).", dlerror());
  }
  return library;
}

}  // namespace

LibraryUse::LibraryUse() {
  Users& all = users();
  for (++all.count; all.forks_under_way != 0; ++all.count) {
    --all.count;
    while (all.forks_under_way != 0) std::this_thread::yield();
  }
  is_allowed_ = !all.has_cleaned_up;
}

LibraryUse::~LibraryUse() { --users().count; }

// OpenSSL cleans up at exit only if the program has initialised it before Shoal does. That exit
// handler is then older than the one added here, and so runs after the sockets have been flushed.
OpenSsl::OpenSsl() : library_(open_libssl()) {
  if (init_(OPENSSL_INIT_NO_ATEXIT, nullptr) != 1 || before_clean_up_(stop_users) != 1) {
    clear_errors();
    fail(ErrorCode::system, "SHOAL_ENCRYPT=1: OpenSSL cannot start. Check OPENSSL_CONF.");
  }
  ExitHook::run_before_present_handlers();
  pthread_atfork(pause_users, resume_users, forget_users);
}

const OpenSsl& OpenSsl::get() {
  static const OpenSsl library;
  return library;
}

bool OpenSsl::has_cleaned_up() { return users().has_cleaned_up; }

OpenSsl::Symbol OpenSsl::find(const char* name) const {
  void* const address = dlsym(library_, name);
  if (address == nullptr)
    fail(ErrorCode::unsupported, "SHOAL_ENCRYPT=1: this libssl.so.3 lacks {}.", name);
  return {address};
}

}  // namespace shoal::detail::tls
