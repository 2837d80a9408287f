// fused_matmul (fused | pair | product | transfer) SOCKET
// Square float32 products. The pair makes its whole product in one call of oneDNN.
#include <dlfcn.h>

#include <cmath>
#include <cstdlib>
#include <shoal/shoal.hpp>
#include <span>
#include <string_view>
#include <vector>

#include "../harness/worker.hpp"

namespace {

using Floats = std::span<float>;

// In the order of MATMULS in report.py.
enum class Kind : std::int64_t { all_gather, reduce_scatter, all_reduce };

void multiply(Floats left, Floats right, Floats out, std::int64_t n) {
  using Size = std::int64_t;
  using Gemm = int (*)(char, char, Size, Size, Size, float, const float*, Size, const float*, Size,
                       float, float*, Size);
  static const auto gemm = [] {
    void* newer = dlopen("libdnnl.so.3", RTLD_NOW);
    void* library = newer != nullptr ? newer : dlopen("libdnnl.so.2", RTLD_NOW);
    if (library == nullptr) throw std::runtime_error("this benchmark needs oneDNN");
    return reinterpret_cast<Gemm>(dlsym(library, "dnnl_sgemm"));
  }();
  gemm('N', 'N', n, n, n, 1, left.data(), n, right.data(), n, 0, out.data(), n);
}

float left_value(int rank, std::size_t index, int call) {
  return static_cast<float>((index + rank + call) % 7);
}

class Bench {
 public:
  explicit Bench(std::string_view variant) : variant_(variant) {}

  harness::Reply sample(const harness::SampleRequest& request) {
    kind_ = static_cast<Kind>(request.operation);
    const std::size_t count = request.bytes / sizeof(float);
    n_ = static_cast<std::size_t>(std::sqrt(count));
    const std::size_t part = count / world_.size();
    left_ = buffer(0, kind_ == Kind::all_gather ? part : count);
    right_ = buffer(1, count);
    between_ = buffer(2, count);
    out_ = buffer(3, kind_ == Kind::reduce_scatter ? part : count);
    for (std::size_t i = 0; i < count; ++i) right_[i] = static_cast<float>(i % 5);
    const auto refresh = [&](int call) {
      for (std::size_t i = 0; i < left_.size(); ++i) left_[i] = left_value(world_.rank(), i, call);
    };
    const double seconds = harness::mean_seconds(world_, request, refresh,
                                                 [&] { variant_ == "fused" ? fused() : apart(); });
    return {seconds, variant_ == "fused" || variant_ == "pair" ? count_wrong() : 0};
  }

 private:
  Floats buffer(std::size_t index, std::size_t count) {
    return Floats(memory_).subspan(index * harness::largest_bytes / sizeof(float), count);
  }

  void fused() const {
    const shoal::Matmul matmul{left_, right_, left_.size() / n_, n_, n_};
    if (kind_ == Kind::all_gather) return world_.all_gather_matmul(matmul, out_, between_);
    if (kind_ == Kind::all_reduce) return world_.matmul_all_reduce(matmul, out_);
    world_.matmul_reduce_scatter(matmul, out_);
  }

  void apart() const {
    const bool transfers = variant_ != "product";
    if (transfers && kind_ == Kind::all_gather) world_.all_gather(left_, between_);
    if (variant_ != "transfer") {
      multiply(kind_ == Kind::all_gather ? between_ : left_, right_,
               kind_ == Kind::reduce_scatter ? between_ : out_, static_cast<std::int64_t>(n_));
    }
    if (transfers && kind_ == Kind::reduce_scatter) world_.reduce_scatter(between_, out_);
    if (transfers && kind_ == Kind::all_reduce) world_.all_reduce(out_, out_);
  }

  // One element of each row, as all of them would take far longer than the benchmark.
  std::int64_t count_wrong() const {
    const std::size_t part_rows = n_ / world_.size();
    std::int64_t wrong = 0;
    for (std::size_t row = 0; row < out_.size() / n_; ++row) {
      const std::size_t column = row * 31 % n_;
      const std::size_t source = kind_ == Kind::all_gather       ? row % part_rows
                                 : kind_ == Kind::reduce_scatter ? world_.rank() * part_rows + row
                                                                 : row;
      float sum = 0;
      for (int rank = 0; rank < world_.size(); ++rank) {
        if (kind_ == Kind::all_gather && row / part_rows != static_cast<std::size_t>(rank))
          continue;
        for (std::size_t k = 0; k < n_; ++k) {
          sum += left_value(rank, source * n_ + k, 0) * static_cast<float>((k * n_ + column) % 5);
        }
      }
      wrong += out_[row * n_ + column] != sum ? 1 : 0;
    }
    return wrong;
  }

  std::string_view variant_;
  shoal::Communicator world_ = shoal::init();
  std::vector<float> memory_ = std::vector<float>(harness::largest_bytes);
  Kind kind_ = Kind::all_gather;
  std::size_t n_ = 0;
  Floats left_, right_, between_, out_;
};

}  // namespace

int main(int /*argc*/, char** argv) {
  if (const char* rank = std::getenv("RANK")) harness::pin_to_core(std::atoi(rank));
  Bench bench(argv[1]);
  harness::serve_requests(
      argv[2], [&](const harness::SampleRequest& request) { return bench.sample(request); });
}
