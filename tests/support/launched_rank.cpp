// A rank for real launchers to start. It prints what it gathered: its argument plus each rank.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "shoal/shoal.hpp"

int main(int argc, char** argv) try {
  const shoal::Communicator world = shoal::init();
  const std::vector<int> own = {(argc > 1 ? std::atoi(argv[1]) : 0) + world.rank()};
  std::vector<int> all(world.size());
  world.all_gather(own, all);

  std::string line = "rank " + std::to_string(world.rank()) + " has";
  for (const int value : all) line.append(" ").append(std::to_string(value));
  std::printf("%s.\n", line.c_str());
} catch (const shoal::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
