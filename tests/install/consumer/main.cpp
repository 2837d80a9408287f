// A user's program, built against the installed tree alone.
#include <shoal/shoal.hpp>

#include <cstdio>
#include <vector>

int main() {
  shoal::Communicator world = shoal::init();
  std::vector<int> data = {world.rank() + 1, 10};
  world.all_reduce(data, data);
  try {
    world.broadcast(data, /*root=*/world.size());
  } catch (const shoal::Error&) {  // Caught only if its type crosses the library's edge.
    std::printf("%d %d\n", data[0], data[1]);
  }
}
