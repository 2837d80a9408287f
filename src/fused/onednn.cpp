#include "fused/onednn.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/fail.hpp"
#include "base/float_mode.hpp"
#include "base/process.hpp"
#include "shoal/fused.hpp"

namespace shoal {
namespace detail {
namespace {

const pid_t loading_process = getpid();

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
      bind(thread_number_, scope, "omp_get_thread_num");
      bind(run_on_team_, scope, "GOMP_parallel");
      break;
    }
  }
}

int OneDnn::thread_limit() const {
  // After a fork, GNU OpenMP waits for ever for threads that were not copied.
  return run_on_team_ == nullptr || getpid() != loading_process ? 1 : get_threads_();
}

const OneDnn& OneDnn::get(std::string_view call) {
  static const OneDnn library(call);
  return library;
}

// Runs `action(number)` on the OpenMP threads that would help the calling one.
template <class Action>
void OneDnn::on_each_worker(int threads, Action action) const {
  auto body = [&] {
    if (const int number = thread_number_(); number != 0) action(number);
  };
  run_on_team_([](void* call) { (*static_cast<decltype(body)*>(call))(); }, &body, threads, 0);
}

void OneDnn::multiply(const Gemm& gemm, int threads) const {
  const int before = set_threads_ != nullptr ? get_threads_() : threads;
  if (threads != before) set_threads_(threads);
  // The workers are the program's too, and each keeps a floating-point mode of its own.
  std::vector<FloatMode> modes(threads > 1 ? threads : 0);
  if (threads > 1) {
    on_each_worker(threads, [&](int number) {
      modes[number] = FloatMode::current();
      FloatMode().apply();
    });
  }
  const int status = in_default_float_mode([&] {
    return sgemm_('N', gemm.right_is_transposed ? 'T' : 'N', gemm.rows, gemm.columns, gemm.inner, 1,
                  gemm.left.data, gemm.left.stride, gemm.right.data, gemm.right.stride,
                  gemm.accumulates ? 1 : 0, gemm.out.data, gemm.out.stride);
  });
  if (!std::ranges::all_of(modes, &FloatMode::is_default)) {
    on_each_worker(threads, [&](int number) { modes[number].apply(); });
  }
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
