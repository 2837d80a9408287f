// Gives each C++ snippet of the manual the names that it takes for granted, and checks its results.
// test_manual.py writes the snippets to PAGE/HEADING.inc, and runs each on 8 ranks.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <shoal/cuda.hpp>
#include <shoal/sharded.hpp>
#include <shoal/shoal.hpp>
#include <stdexcept>

namespace {

using Floats = std::vector<float>;
constexpr int world_size = 8;

void expect(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error("wrong " + what);
}

Floats filled(std::size_t count, int value) {
  Floats values(count, static_cast<float>(value));
  return values;
}

void groups() {
  const shoal::Communicator world = shoal::init();
#include "cpp/groups.inc"
  expect(row->size() == 2 && row->rank() == world.rank() % 2, "row");
}

void asynchronous_calls() {
  const shoal::Communicator world = shoal::init();
  const int rank = world.rank();
  const auto row = world.split(rank / 2);
  const int right = (rank + 1) % world_size;
  const int left = (rank + world_size - 1) % world_size;
  const Floats in = filled(3, rank);
  const Floats edge = filled(3, rank);
  const Floats whole = filled(2, rank);
  Floats out(3);
  Floats halo(3);
  Floats part(1);
  Floats all(world_size);
  const auto update = [](Floats& values) { values[0] += 100; };
  const shoal::Stream other_stream;
#include "cpp/asynchronous-calls.inc"
  expect(out == filled(3, 28), "sum");
  expect(halo == filled(3, left), "halo");
  expect(all == Floats{101, 101, 105, 105, 109, 109, 113, 113}, "stream");
}

void fused() {
  if (!shoal::has_matmul()) return;
  const shoal::Communicator world = shoal::init();
  const std::size_t m = 2;
  const std::size_t k = 3;
  const std::size_t n = 4;
  const Floats part = filled(1, world.rank());
  const Floats addend = filled(world_size, 10);
  const Floats weight = filled(n, 3);
  const Floats a = filled(m * k, world.rank());
  const Floats b = filled(k * n, 2);
  Floats sum(world_size);
  Floats x = filled(m * n, world.rank());
  Floats residual = filled(m * n, 4);
  Floats c(m * n);
#include "fused/in-c.inc"
  expect(sum == Floats{10, 11, 12, 13, 14, 15, 16, 17}, "all_gather_add");
  expect(residual == filled(m * n, 32) && x == filled(m * n, 3), "norm");
  expect(c == filled(m * n, 28 * 3 * 2), "product");
}

void quantized() {
  const shoal::Communicator world = shoal::init();
  const Floats in = filled(3, world.rank());
  Floats out(3);
#include "clusters/quantised-all-reduce.inc"
  expect(out == filled(3, 28), "sum");
}

// Every row rises, so its last element is its best.
void sharded() {
  constexpr int columns = 50257;
  constexpr int chunk = (columns + 3) / 4;
  const int first = shoal::init().rank() % 4 * chunk;
  Floats local;
  for (int row = 0; row < 4; ++row) {
    for (int column = first; column < std::min(first + chunk, columns); ++column) {
      local.push_back(static_cast<float>(column));
    }
  }
  const std::optional<shoal::DistTensor> w;
#include "layouts/in-c.inc"
  expect(best.size() == 200 && std::abs(best[0] - std::sqrt(3.0F)) < 1e-3F, "values");
  expect(indices.local_as<std::int64_t>()[0] == columns - 1, "indices");
}

void rule() {
#include "layouts/writing-a-rule.inc"
  expect(shoal::has_rule("bilinear"), "rule");
}

// Only compiled. tests/cuda runs the same calls.
[[maybe_unused]] void cuda(float* pointer, std::size_t count, shoal::cuda::Stream stream,
                           void (*fill)(float*), void (*use)(float*)) {
#include "cuda/two-ways-to-call.inc"
}

}  // namespace

int main(int /*count*/, char** arguments) try {
  const std::map<std::string, void (*)()> snippets = {
      {"cpp/groups", groups},
      {"cpp/asynchronous-calls", asynchronous_calls},
      {"clusters/quantised-all-reduce", quantized},
      {"fused/in-c", fused},
      {"layouts/in-c", sharded},
      {"layouts/writing-a-rule", rule},
      {"cuda/two-ways-to-call", [] {}}};
  expect(snippets.contains(arguments[1]), "name: give this snippet a function in " __FILE__);
  snippets.at(arguments[1])();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
