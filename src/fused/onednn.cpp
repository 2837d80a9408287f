#include "fused/onednn.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

#include "base/fail.hpp"
#include "shoal/fused.hpp"

namespace shoal {
namespace detail {
namespace {

void* open_onednn() {
  const char* chosen = std::getenv("SHOAL_ONEDNN");
  if (chosen != nullptr && *chosen != '\0') return dlopen(chosen, RTLD_NOW | RTLD_LOCAL);
  void* newer = dlopen("libdnnl.so.3", RTLD_NOW | RTLD_LOCAL);
  return newer != nullptr ? newer : dlopen("libdnnl.so.2", RTLD_NOW | RTLD_LOCAL);
}

template <class Function>
bool bind(Function*& function, void* library, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace

OneDnn::OneDnn(std::string_view call) {
  void* const library = open_onednn();
  if (library == nullptr || !bind(sgemm_, library, "dnnl_sgemm")) {
    fail(ErrorCode::unsupported,
         "{} needs oneDNN: {}. Install it (libdnnl-dev on Debian and Ubuntu), or name its library "
         "in SHOAL_ONEDNN.",
         call, dlerror());
  }
  if (bind(set_threads_, library, "omp_set_num_threads")) {
    bind(get_threads_, library, "omp_get_max_threads");
  }
}

const OneDnn& OneDnn::get(std::string_view call) {
  static const OneDnn library(call);
  return library;
}

void OneDnn::multiply(const Job& job, int threads) const {
  const int allowed = get_threads_ != nullptr ? get_threads_() : 1;
  if (threads < allowed) set_threads_(threads);
  const auto size = [](std::size_t count) { return static_cast<Size>(count); };
  const int status =
      sgemm_('N', job.right_is_transposed ? 'T' : 'N', size(job.rows), size(job.columns),
             size(job.inner), 1, job.left.data, size(job.left.stride), job.right.data,
             size(job.right.stride), job.accumulates ? 1 : 0, job.out.data, size(job.out.stride));
  if (threads < allowed) set_threads_(allowed);
  if (status != 0) {
    fail(ErrorCode::system, "oneDNN's matrix product returned {}{}.", status,
         status == 1 ? ", out of memory" : "");
  }
}

}  // namespace detail

bool has_matmul() try {
  detail::OneDnn::get("matmul");
  return true;
} catch (const Error&) {
  return false;
}

}  // namespace shoal
