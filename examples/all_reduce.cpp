// Sums a vector over all ranks.
//
//   shoal run -n 4 example_all_reduce
#include <cstdio>
#include <shoal/shoal.hpp>
#include <vector>

int main() {
  const shoal::Communicator world = shoal::init();

  std::vector<float> data(1000, static_cast<float>(world.rank() + 1));
  world.all_reduce(data, data);

  std::printf("rank %d of %d: the sum is %g\n", world.rank(), world.size(), data[0]);
}
