// Any MPI's all-gather, followed by Shoal's add.
#include <mpi.h>

#include "add.hpp"

namespace {

struct World {
  static int rank() { return ask(MPI_Comm_rank); }
  static int size() { return ask(MPI_Comm_size); }
  static void barrier() { MPI_Barrier(MPI_COMM_WORLD); }
  static int ask(int (*query)(MPI_Comm, int*)) {
    int value = 0;
    query(MPI_COMM_WORLD, &value);
    return value;
  }
};

}  // namespace

int main(int argc, char** argv) {
  using fused::Halves;
  MPI_Init(nullptr, nullptr);
  const World world;
  fused::AddBench bench;
  bench.serve(world, argv[argc - 1], true,
              [&](Halves part, Halves addend, Halves sum, Halves gathered) {
                const int count = static_cast<int>(part.size());
                MPI_Allgather(part.data(), count, MPI_UINT16_T, gathered.data(), count,
                              MPI_UINT16_T, MPI_COMM_WORLD);
                bench.add(gathered, addend, sum);
              });
  MPI_Finalize();
}
