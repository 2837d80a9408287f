// oneDNN 2 or 3, loaded at run time. We declare the few C functions that we call, so no header is
// needed and one build serves both versions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "fused/gemm.hpp"

namespace shoal::detail {

// Each function is `dnnl_` and its name. Those that return an `int` return 0 for success.
struct OneDnnApi {
  using Size = std::int64_t;
  using Object = void*;
  struct ExecArg {
    int role;
    Object memory;
  };

  int (*sgemm)(char, char, Size, Size, Size, float, const float*, Size, const float*, Size, float,
               float*, Size);
  unsigned (*get_effective_cpu_isa)();
  int (*engine_create)(Object*, int, std::size_t);
  int (*stream_create)(Object*, Object, unsigned);
  int (*stream_wait)(Object);
  int (*stream_destroy)(Object);
  int (*post_ops_create)(Object*);
  int (*post_ops_destroy)(Object);
  int (*primitive_attr_create)(Object*);
  int (*primitive_attr_set_scratchpad_mode)(Object, int);
  int (*primitive_attr_set_fpmath_mode)(Object, int);
  int (*primitive_attr_set_post_ops)(Object, Object);
  int (*primitive_attr_destroy)(Object);
  int (*primitive_desc_query)(Object, int, int, void*);
  Object (*primitive_desc_query_md)(Object, int, int);
  int (*primitive_desc_destroy)(Object);
  int (*primitive_create)(Object*, Object);
  int (*primitive_execute)(Object, Object, int, const ExecArg*);
  int (*primitive_destroy)(Object);
  std::size_t (*memory_desc_get_size)(Object);
  int (*memory_create)(Object*, Object, Object, void*);
  int (*memory_set_data_handle)(Object, void*);
  int (*memory_destroy)(Object);

  // Only the functions of the version that was loaded are set. In version 2 a descriptor is a
  // struct of the caller's, and in version 3 an object of the library's.
  struct {
    int (*memory_desc_init_by_strides)(Object, int, const Size*, int, const Size*);
    int (*matmul_desc_init)(Object, Object, Object, Object, Object);
    int (*primitive_desc_create)(Object*, Object, Object, Object, Object);
    int (*post_ops_append_sum)(Object, float);
  } v2;
  struct {
    int (*memory_desc_create_with_strides)(Object*, int, const Size*, int, const Size*);
    int (*memory_desc_destroy)(Object);
    int (*matmul_primitive_desc_create)(Object*, Object, Object, Object, Object, Object, Object);
    int (*post_ops_append_sum)(Object, float, std::int32_t, int);
  } v3;
};

// The OpenMP that oneDNN uses. All are null if it has none.
struct OpenMpApi {
  int (*get_max_threads)();
  void (*set_num_threads)(int);
  int (*get_thread_num)();
  // What a compiler calls for `#pragma omp parallel`. LLVM's and Intel's OpenMP have it too.
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
};

class OneDnn {
 public:
  // Throws `unsupported`, in the name of `call`, if the library cannot be loaded.
  static const OneDnn& get(std::string_view call);
  // Throws unless a function's result means success.
  static void check(int status);

  const OneDnnApi& api() const { return api_; }
  const OpenMpApi& openmp() const { return openmp_; }
  OneDnnApi::Object engine() const { return engine_; }
  bool is_version_2() const { return api_.v2.matmul_desc_init != nullptr; }

  // The calling thread's OpenMP setting.
  int thread_limit() const;
  // Without VNNI, an int8 product adds pairs of terms in 16 bits, which saturate.
  bool has_vnni() const;
  // With AVX-512 but not its BF16 part, oneDNN's bfloat16 product is slower than its float32 one.
  bool emulates_bfloat16() const;

  // A product of float32 matrices that needs no primitive, and so is never refused.
  void sgemm(const Gemm& gemm) const;

 private:
  explicit OneDnn(std::string_view call);

  OneDnnApi api_{};
  OpenMpApi openmp_{};
  OneDnnApi::Object engine_ = nullptr;
  unsigned isa_ = 0;
};

}  // namespace shoal::detail
