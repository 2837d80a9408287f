// Products with int8 matrices, scales and addends give the reference's results.
#include "fused/scaled_cases.hpp"

namespace shoal::test {
namespace {

void check_every_form(const Communicator& group, std::initializer_list<Sizes> all_sizes,
                      int repeats) {
  std::uint64_t seed = std::uint64_t{1000} * group.size();
  for (const Sizes sizes : all_sizes) {
    for (const Collective collective : product_collectives) {
      for (const Int8Side int8 : {Int8Side::neither, Int8Side::right, Int8Side::both}) {
        for (int turn = 0; turn < repeats; ++turn) {
          check_scaled_matmul(group, collective, int8, sizes, ++seed);
        }
      }
      ++seed;
    }
  }
}

TEST(ScaledMatmul, MatchesTheReferenceAtAwkwardSizes) {
  NEED_ONEDNN();
  const auto check = [](const Communicator& world) {
    check_every_form(world, {{0, 4, 4}, {2, 0, 3}, {2, 3, 0}, {1, 1, 1}, {3, 37, 19}, {27, 5, 7}},
                     sanitized ? 2 : 9);
  };
  on_threads(3, check);
  if (!sanitized) on_processes(2, check);
}

// With one rank, the product has all the cores.
TEST(ScaledMatmul, MatchesTheReferenceBeyondOneTileAndOnSeveralThreads) {
  NEED_ONEDNN();
  // ThreadSanitizer does not see how OpenMP orders its threads.
  if (sanitized) return;
  check_every_form(init_all(1).front(),
                   {{2053, 2, 3}, {3, 16411, 2}, {27, 2053, 2}, {4, 4, 16411}, {27, 3, 4201}}, 1);
}

TEST(ScaledMatmul, GathersScalesWithRowsThatArriveInPieces) {
  NEED_ONEDNN();
  std::uint64_t seed = 0;
  for (const char* transport : {"shm", "tcp"}) {
    for (const char* algorithm : {"mesh", "ring", "nhr"}) {
      seed += 10;
      if (sanitized && seed != 50) continue;
      isolated([&] {
        setenv("SHOAL_TRANSPORT", transport, 1);
        setenv("SHOAL_REPRODUCIBLE", "1", 1);  // For several bands of rows.
        const auto check = [&](const Communicator& world) {
          for (const int turn : {0, 1, 2}) {
            check_scaled_matmul(world, Collective::all_gather, Int8Side::both, {139, 521, 2},
                                seed + turn);
          }
          check_scaled_matmul(world, Collective::reduce_scatter, Int8Side::both, {139, 2, 19},
                              seed);
          check_scaled_matmul(world, Collective::all_reduce, Int8Side::right, {139, 2, 263}, seed);
        };
        on_threads(3, check, {.algorithm = algorithm});
      });
    }
  }
}

TEST(ScaledMatmul, SumsTheLargestInt8ValuesExactly) {
  NEED_ONEDNN();
  if (sanitized) return;
  const Communicator alone = init_all(1).front();
  for (const std::size_t rows : {1, 5, 67}) {
    for (const std::size_t inner : {3, 64, 2051}) check_int8_extremes(alone, rows, inner);
  }
  check_int8_extremes(alone, 5, 131071);
}

}  // namespace
}  // namespace shoal::test
