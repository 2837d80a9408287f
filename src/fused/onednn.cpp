#include "fused/onednn.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/fail.hpp"
#include "shoal/fused.hpp"

namespace shoal {
namespace detail {
namespace {

const pid_t loading_process = getpid();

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
  // oneDNN's own calls go to the program's OpenMP, if that has one.
  for (void* const scope : {RTLD_DEFAULT, library}) {
    if (bind(get_threads_, scope, "omp_get_max_threads") &&
        bind(set_threads_, scope, "omp_set_num_threads")) {
      break;
    }
  }
}

int OneDnn::thread_limit() const {
  // After a fork, GNU OpenMP waits for ever for threads that were not copied.
  return set_threads_ == nullptr || getpid() != loading_process ? 1 : get_threads_();
}

const OneDnn& OneDnn::get(std::string_view call) {
  static const OneDnn library(call);
  return library;
}

void OneDnn::multiply(const Job& job, int threads) const {
  const int before = set_threads_ != nullptr ? get_threads_() : threads;
  if (threads != before) set_threads_(threads);
  const auto size = [](std::size_t count) { return static_cast<Size>(count); };
  const int status =
      sgemm_('N', job.right_is_transposed ? 'T' : 'N', size(job.rows), size(job.columns),
             size(job.inner), 1, job.left.data, size(job.left.stride), job.right.data,
             size(job.right.stride), job.accumulates ? 1 : 0, job.out.data, size(job.out.stride));
  if (threads != before) set_threads_(before);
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
