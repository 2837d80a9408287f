// The grid on any MPI.
#include <mpi.h>

#include "driver.hpp"

namespace {

class Mpi {
 public:
  Mpi() {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }
  ~Mpi() { MPI_Finalize(); }

  int rank() const { return rank_; }
  int size() const { return size_; }
  static void barrier() { MPI_Barrier(MPI_COMM_WORLD); }
  static void all_reduce(std::span<float> in, std::span<float> out) {
    MPI_Allreduce(in.data(), out.data(), count(in), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  static void all_gather(std::span<float> in, std::span<float> out) {
    MPI_Allgather(in.data(), count(in), MPI_FLOAT, out.data(), count(in), MPI_FLOAT,
                  MPI_COMM_WORLD);
  }
  static void reduce_scatter(std::span<float> in, std::span<float> out) {
    MPI_Reduce_scatter_block(in.data(), out.data(), count(out), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
  void all_to_all(std::span<float> in, std::span<float> out) const {
    const int each = count(in) / size_;
    MPI_Alltoall(in.data(), each, MPI_FLOAT, out.data(), each, MPI_FLOAT, MPI_COMM_WORLD);
  }
  static void broadcast(std::span<float> data) {
    MPI_Bcast(data.data(), count(data), MPI_FLOAT, 0, MPI_COMM_WORLD);
  }
  void all_reduce_in_new_group(std::span<float> in, std::span<float> out) const {
    MPI_Comm group = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, 0, rank_, &group);
    MPI_Allreduce(in.data(), out.data(), count(in), MPI_FLOAT, MPI_SUM, group);
    MPI_Comm_free(&group);
  }

 private:
  static int count(std::span<float> data) { return static_cast<int>(data.size()); }

  int rank_ = 0;
  int size_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  Mpi mpi;
  grid::serve(mpi, argv[argc - 1]);
}
