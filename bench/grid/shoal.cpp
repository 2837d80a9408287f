// The grid on Shoal: grid_shoal [--allocator | --split | --full-start | --threads N] SOCKET
#include <shoal/shoal.hpp>
#include <string_view>
#include <thread>

#include "driver.hpp"

namespace {

class Shoal {
 public:
  Shoal(shoal::Communicator world, std::string_view mode)
      : world_(std::move(world)), mode_(mode), all_ranks_(world_.world_ranks()) {}

  int rank() const { return world_.rank(); }
  int size() const { return world_.size(); }
  void barrier() const { world_.barrier(); }
  void all_reduce(std::span<float> in, std::span<float> out) const { world_.all_reduce(in, out); }
  void all_gather(std::span<float> in, std::span<float> out) const { world_.all_gather(in, out); }
  void reduce_scatter(std::span<float> in, std::span<float> out) const {
    world_.reduce_scatter(in, out);
  }
  void all_to_all(std::span<float> in, std::span<float> out) const { world_.all_to_all(in, out); }
  void broadcast(std::span<float> data) const { world_.broadcast(data, 0); }
  void all_reduce_in_new_group(std::span<float> in, std::span<float> out) const {
    new_group().all_reduce(in, out);
  }

 private:
  shoal::Communicator new_group() const {
    if (mode_ == "--split") return *world_.split(0, rank());
    if (mode_ != "--full-start") return world_.subgroup(all_ranks_);
    shoal::RootInfo root = rank() == 0 ? shoal::make_root_info() : shoal::RootInfo();
    world_.broadcast(root.bytes, 0);
    return shoal::init(root, rank(), size());
  }

  shoal::Communicator world_;
  std::string_view mode_;
  std::vector<int> all_ranks_;
};

void serve_as_threads(int ranks, const std::string& socket) {
  std::vector<std::thread> threads;
  for (const shoal::Communicator& world : shoal::init_all(ranks)) {
    threads.emplace_back([world, socket] {
      harness::pin_to_core(world.rank());
      Shoal library(world, "");
      grid::serve(library, socket);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view mode = argv[1];
  const std::string socket = argv[argc - 1];
  if (mode == "--threads") {
    serve_as_threads(std::stoi(argv[2]), socket);
    return 0;
  }
  Shoal library(shoal::init(), mode);
  if (mode == "--allocator") {
    shoal::Vector<float> input(harness::largest_bytes / sizeof(float));
    shoal::Vector<float> output(input.size());
    grid::serve(library, socket, input.data(), output.data());
  } else {
    grid::serve(library, socket);
  }
}
