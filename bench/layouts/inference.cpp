// Times `shoal::infer`, with its plan cached and not. Prints a line of JSON for each call.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <shoal/infer.hpp>
#include <vector>

namespace {

// The median of several batches.
template <class Call>
double nanoseconds_each(int calls, const Call& call) {
  std::vector<double> times(9);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    for (int each = 0; each < calls; ++each) call();
    time =
        std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2] / calls;
}

void report(const char* op, std::vector<shoal::TensorSpec> inputs,
            const shoal::OperatorArguments& arguments) {
  const double cached = nanoseconds_each(100000, [&] { shoal::infer(op, inputs, arguments); });
  // An argument that no rule reads makes each call a new one.
  shoal::OperatorArguments fresh = arguments;
  auto& serial = std::get<std::int64_t>(fresh.emplace_back("serial", 0).second);
  const double first = nanoseconds_each(100, [&] {
    ++serial;
    shoal::infer(op, inputs, fresh);
  });
  std::printf("{\"op\": \"%s\", \"cached_ns\": %.0f, \"first_ns\": %.0f}\n", op, cached, first);
}

}  // namespace

int main() {
  const shoal::Mesh mesh({2, 4}, {"dp", "tp"});
  const shoal::TensorSpec x{{512, 4096}, mesh.layout("dp, tp")};
  const shoal::TensorSpec row{{4096}, mesh.layout("-")};
  report("add", {x, x}, {});
  report("topk", {{{8, 50257}, x.layout}}, {{"k", 50}, {"dim", -1}});
  report("layer_norm", {x, row, row}, {{"normalized_shape", shoal::Extents{4096}}, {"eps", 1e-5}});
  report("split", {x}, {{"split_size_or_sections", 1024}, {"dim", 1}});
  report("matmul", {x, {{4096, 4096}, mesh.layout("-, tp")}}, {});
}
