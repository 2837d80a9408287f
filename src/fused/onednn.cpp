#include "fused/onednn.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include "base/fail.hpp"
#include "base/process.hpp"
#include "shoal/fused.hpp"

namespace shoal {
namespace detail {
namespace {

const pid_t loading_process = getpid();

// Values of `dnnl_cpu_isa_t`. Each has the bits of the instruction sets that it includes.
namespace isa {
constexpr unsigned avx512_core = 0x27;
constexpr unsigned avx512_core_vnni = 0x67;
constexpr unsigned avx2_vnni_in_v2 = 0x407;
constexpr unsigned avx2_vnni_in_v3 = 0xf;
}  // namespace isa

void* open_onednn() {
  if (const auto file = environment("SHOAL_ONEDNN"))
    return dlopen(file->c_str(), RTLD_NOW | RTLD_LOCAL);
  void* newer = dlopen("libdnnl.so.3", RTLD_NOW | RTLD_LOCAL);
  return newer != nullptr ? newer : dlopen("libdnnl.so.2", RTLD_NOW | RTLD_LOCAL);
}

template <class Function>
bool bind(Function*& function, void* library, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

bool bind_all(OneDnnApi& api, void* library) {
#define SHOAL_BIND(table, name) bind((table).name, library, "dnnl_" #name)
  const bool has_own = SHOAL_BIND(api.v3, matmul_primitive_desc_create)
                           ? SHOAL_BIND(api.v3, memory_desc_create_with_strides) &&
                                 SHOAL_BIND(api.v3, memory_desc_destroy) &&
                                 SHOAL_BIND(api.v3, post_ops_append_sum)
                           : SHOAL_BIND(api.v2, matmul_desc_init) &&
                                 SHOAL_BIND(api.v2, memory_desc_init_by_strides) &&
                                 SHOAL_BIND(api.v2, primitive_desc_create) &&
                                 SHOAL_BIND(api.v2, post_ops_append_sum);
  // Versions before 2.3 lack this one, and have no mode but the strict one.
  if (has_own) SHOAL_BIND(api, primitive_attr_set_fpmath_mode);
  return has_own && SHOAL_BIND(api, sgemm) && SHOAL_BIND(api, get_effective_cpu_isa) &&
         SHOAL_BIND(api, engine_create) && SHOAL_BIND(api, stream_create) &&
         SHOAL_BIND(api, stream_wait) && SHOAL_BIND(api, stream_destroy) &&
         SHOAL_BIND(api, post_ops_create) && SHOAL_BIND(api, post_ops_destroy) &&
         SHOAL_BIND(api, primitive_attr_create) &&
         SHOAL_BIND(api, primitive_attr_set_scratchpad_mode) &&
         SHOAL_BIND(api, primitive_attr_set_post_ops) && SHOAL_BIND(api, primitive_attr_destroy) &&
         SHOAL_BIND(api, primitive_desc_query) && SHOAL_BIND(api, primitive_desc_query_md) &&
         SHOAL_BIND(api, primitive_desc_destroy) && SHOAL_BIND(api, primitive_create) &&
         SHOAL_BIND(api, primitive_execute) && SHOAL_BIND(api, primitive_destroy) &&
         SHOAL_BIND(api, memory_desc_get_size) && SHOAL_BIND(api, memory_create) &&
         SHOAL_BIND(api, memory_set_data_handle) && SHOAL_BIND(api, memory_destroy);
#undef SHOAL_BIND
}

}  // namespace

OneDnn::OneDnn(std::string_view call) {
  void* const library = open_onednn();
  if (library == nullptr || !bind_all(api_, library)) {
    fail(ErrorCode::unsupported,
         "{} needs oneDNN: {}. Install it (libdnnl-dev on Debian and Ubuntu), or name its library "
         "in SHOAL_ONEDNN.",
         call, dlerror());
  }
  // oneDNN's own calls go to the program's OpenMP, if that has one.
  for (void* const scope : {RTLD_DEFAULT, library}) {
    if (bind(openmp_.get_max_threads, scope, "omp_get_max_threads") &&
        bind(openmp_.set_num_threads, scope, "omp_set_num_threads")) {
      bind(openmp_.get_thread_num, scope, "omp_get_thread_num");
      bind(openmp_.parallel, scope, "GOMP_parallel");
      break;
    }
  }
  constexpr int cpu = 1;
  check(api_.engine_create(&engine_, cpu, 0));
#if defined(__x86_64__)
  isa_ = api_.get_effective_cpu_isa();
#endif
}

const OneDnn& OneDnn::get(std::string_view call) {
  static const OneDnn library(call);
  return library;
}

void OneDnn::check(int status) {
  if (status == 0) return;
  fail(ErrorCode::system, "oneDNN's matrix product returned {}{}.", status,
       status == 1 ? ", out of memory" : "");
}

int OneDnn::thread_limit() const {
  // After a fork, GNU OpenMP waits for ever for threads that were not copied.
  return openmp_.parallel == nullptr || getpid() != loading_process ? 1 : openmp_.get_max_threads();
}

bool OneDnn::has_vnni() const {
  const auto includes = [&](unsigned set) { return (isa_ & set) == set; };
  return includes(isa::avx512_core_vnni) ||
         includes(is_version_2() ? isa::avx2_vnni_in_v2 : isa::avx2_vnni_in_v3);
}

bool OneDnn::emulates_bfloat16() const {
  return isa_ == isa::avx512_core || isa_ == isa::avx512_core_vnni;
}

void OneDnn::sgemm(const Gemm& gemm) const {
  check(api_.sgemm('N', gemm.right_is_transposed ? 'T' : 'N', gemm.rows, gemm.columns, gemm.inner,
                   1, gemm.left.row<const float>(0), gemm.left.stride,
                   gemm.right.row<const float>(0), gemm.right.stride, gemm.accumulates ? 1 : 0,
                   gemm.out.row<float>(0), gemm.out.stride));
}

}  // namespace detail

bool has_matmul() try {
  detail::OneDnn::get("matmul");
  return true;
} catch (const Error&) {
  return false;
}

}  // namespace shoal
