// Loading UCX must not change the process's signal handlers, code or environment.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string>
#include <vector>

#include "shoal/shoal.hpp"

namespace {

std::vector<void (*)(int)> signal_handlers() {
  std::vector<void (*)(int)> handlers;
  for (const int number : {SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV}) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}

// UCX hooks a function by overwriting its first instructions.
std::string start_of_mmap() { return {static_cast<const char*>(dlsym(RTLD_DEFAULT, "mmap")), 16}; }

TEST(Ucx, IsLoadedOnRequestAndLeavesTheProcessAsItWas) {
  const auto handlers = signal_handlers();
  const std::string code = start_of_mmap();
  ASSERT_EQ(dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD), nullptr);
  setenv("SHOAL_TRANSPORT", "ucx", 1);
  setenv("UCX_TLS", "tcp", 1);
  setenv("UCX_NET_DEVICES", "lo", 1);
  unsetenv("UCX_HANDLE_ERRORS");
  std::vector<shoal::Communicator> ranks;
  try {
    ranks = shoal::init_all(2);
  } catch (const shoal::Error& error) {
    if (error.code() != shoal::ErrorCode::unsupported) throw;
    GTEST_SKIP() << error.what();
  }
  void* const library = dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD);
  ASSERT_NE(library, nullptr);
  if (const char* const folder = std::getenv("EXPECTED_UCX")) {
    Dl_info info{};
    dladdr(dlsym(library, "ucp_cleanup"), &info);
    EXPECT_EQ(info.dli_fname, folder + std::string("/libucp.so.0"));
  }
  EXPECT_EQ(signal_handlers(), handlers);
  EXPECT_EQ(start_of_mmap(), code);
  EXPECT_EQ(std::getenv("UCX_HANDLE_ERRORS"), nullptr);

  const auto start_in_child = [] {
    try {
      shoal::init_all(2);
    } catch (const shoal::Error& error) {
      _exit(error.code() == shoal::ErrorCode::forked ? 0 : 1);
    }
    _exit(2);
  };
  const pid_t child = fork();
  if (child == 0) start_in_child();
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0) << "A forked child must be refused, since it lacks UCX's thread.";
}

}  // namespace
