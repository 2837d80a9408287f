// A float32 all-reduce, plain or quantised: quantized_all_reduce none|int8|fp8 SOCKET
#include <algorithm>
#include <cmath>
#include <random>
#include <shoal/shoal.hpp>
#include <string_view>
#include <vector>

#include "../harness/worker.hpp"

namespace {

using shoal::Quantization;

constexpr std::size_t block = 128;

// Like gradients, each rank's values are normally distributed. They repeat after a prime number.
class Inputs {
 public:
  Inputs() {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    for (float& value : values_) value = normal(random);
  }
  float at(int rank, int call, std::size_t i) const {
    return values_[(i + 7919 * static_cast<std::size_t>(rank) + call) % period];
  }

 private:
  static constexpr std::size_t period = 65521;
  std::vector<float> values_ = std::vector<float>(period);
};

// By the bound in docs/clusters.md, with a host for each rank, and some room for float32's
// rounding.
std::int64_t count_wrong(const Inputs& inputs, int ranks, Quantization format,
                         const std::vector<float>& out) {
  std::int64_t wrong = 0;
  for (std::size_t first = 0; first < out.size(); first += block) {
    const std::size_t end = std::min(first + block, out.size());
    float peaks = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      float peak = 0;
      for (std::size_t i = first; i < end; ++i)
        peak = std::max(peak, std::abs(inputs.at(rank, 0, i)));
      peaks += peak;
    }
    for (std::size_t i = first; i < end; ++i) {
      float sum = 0;
      float sizes = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        sum += inputs.at(rank, 0, i);
        sizes += std::abs(inputs.at(rank, 0, i));
      }
      float bound = sizes * 1e-6F;
      if (format == Quantization::int8) bound += peaks / 125;
      if (format == Quantization::fp8) bound += sizes / 8 + peaks / 200'000;
      wrong += std::abs(out[i] - sum) <= bound ? 0 : 1;
    }
  }
  return wrong;
}

}  // namespace

int main(int /*argc*/, char** argv) {
  const std::string_view name = argv[1];
  const Quantization format = name == "int8"  ? Quantization::int8
                              : name == "fp8" ? Quantization::fp8
                                              : Quantization::none;
  const shoal::Communicator world = shoal::init();
  const Inputs inputs;
  std::vector<float> in;
  std::vector<float> out;
  harness::serve_requests(argv[2], [&](const harness::SampleRequest& request) {
    in.resize(static_cast<std::size_t>(request.bytes) / sizeof(float));
    out.resize(in.size());
    const auto refresh = [&, rank = world.rank()](int call) {
      for (std::size_t i = 0; i < in.size(); ++i) in[i] = inputs.at(rank, call, i);
    };
    const auto call = [&] { world.all_reduce(in, out, shoal::Reduce::sum, format); };
    const double seconds = harness::mean_seconds(world, request, refresh, call);
    return harness::Reply{seconds, count_wrong(inputs, world.size(), format, out)};
  });
}
