// fused_add (pair | fused | sum-only) SOCKET
#include "add.hpp"

#include <string_view>

int main(int /*argc*/, char** argv) {
  using fused::Halves;
  const std::string_view variant = argv[1];
  const bool is_pair = variant == "pair";
  const bool gathers = variant != "sum-only";
  const shoal::Communicator world = shoal::init();
  fused::AddBench bench;
  bench.serve(world, argv[2], gathers,
              [&](Halves part, Halves addend, Halves sum, Halves gathered) {
                if (!is_pair)
                  return world.all_gather_add(part, addend, sum, gathers ? gathered : Halves());
                world.all_gather(part, gathered);
                bench.add(gathered, addend, sum);
              });
}
