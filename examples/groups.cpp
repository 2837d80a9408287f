// Arranges the ranks in rows of two, and reduces along rows and columns at the same time.
//
//   shoal run -n 4 example_groups
#include <cstdio>
#include <shoal/shoal.hpp>
#include <vector>

int main() {
  const shoal::Communicator world = shoal::init();
  const int rank = world.rank();

  // A subgroup is made by its members alone, from a list of ranks.
  std::vector<int> members = {rank / 2 * 2};
  if (members[0] + 1 < world.size()) members.push_back(members[0] + 1);
  const shoal::Communicator row = world.subgroup(members, {.name = "row"});
  // A split is made by all ranks together: those with one colour form a group.
  const shoal::Communicator column = *world.split(/*colour=*/rank % 2, rank, {.name = "column"});

  // The other ranks read a shoal::Vector directly, which saves a copy.
  const shoal::Vector<float> own(1 << 16, static_cast<float>(rank + 1));
  shoal::Vector<float> sum(own.size());
  shoal::Vector<float> largest(own.size());

  const shoal::Handle along_row = row.async().all_reduce(own, sum);
  const shoal::Handle along_column = column.async().all_reduce(own, largest, shoal::Reduce::max);
  // Both calls go on while the program does other work here.
  along_row.wait();
  along_column.wait();

  std::printf("rank %d: row sum %g, column maximum %g\n", rank, sum[0], largest[0]);
}
