// A job in which one rank fails, and the others fail because they have lost it.
// Usage: failing_job VICTIM kill|exit|return catch|abort
#include <sys/resource.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "shoal/error.hpp"
#include "shoal/init.hpp"

int main(int /*argc*/, char** argv) {
  const std::string_view how = argv[2];
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);

  const shoal::Communicator world = shoal::init();
  const bool victim = world.rank() == std::atoi(argv[1]);
  // Freeing this keeps the victim from ending as quickly as the others.
  const std::vector<char> ballast(victim ? 64 << 20 : 0, 1);
  world.barrier();
  if (victim) {
    if (how == "kill") std::raise(SIGKILL);
    if (how == "exit") std::exit(3);
    return 3;
  }
  try {
    world.barrier();
  } catch (const shoal::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    if (std::string_view(argv[3]) == "abort") std::abort();
    return 1;
  }
}
