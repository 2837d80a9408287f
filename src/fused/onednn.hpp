// oneDNN, loaded at run time. Its float32 product is the same call in every version, unlike its
// primitives, so no header is needed and one build serves all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace shoal::detail {

class OneDnn {
 public:
  // Row-major, with `stride` elements from one row to the next.
  template <class T>
  struct MatrixView {
    T* data;
    std::size_t stride;
  };
  struct Gemm {
    std::size_t rows;
    std::size_t inner;
    std::size_t columns;
    MatrixView<const float> left;
    MatrixView<const float> right;
    bool right_is_transposed;
    MatrixView<float> out;
    bool accumulates;
  };

  // Throws `unsupported`, in the name of `call`, if the library cannot be loaded.
  static const OneDnn& get(std::string_view call);

  // The calling thread's OpenMP setting.
  int thread_limit() const;
  // In the default floating-point mode, on every thread.
  void multiply(const Gemm& gemm, int threads) const;

 private:
  explicit OneDnn(std::string_view call);

  template <class Action>
  void on_each_worker(int threads, Action action) const;

  using Size = std::int64_t;
  int (*sgemm_)(char, char, Size, Size, Size, float, const float*, Size, const float*, Size, float,
                float*, Size) = nullptr;
  // Null in a build without OpenMP.
  int (*get_threads_)() = nullptr;
  void (*set_threads_)(int) = nullptr;
  int (*thread_number_)() = nullptr;
  // What a compiler calls for `#pragma omp parallel`. LLVM's and Intel's OpenMP have it too.
  void (*run_on_team_)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
};

}  // namespace shoal::detail
