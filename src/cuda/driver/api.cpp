#include "cuda/driver/api.hpp"

#include <dlfcn.h>

#include "base/fail.hpp"

namespace shoal::detail::gpu {
namespace {

template <class Function>
void find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) {
    fail(ErrorCode::unsupported, "cannot use a GPU: the NVIDIA driver is too old to have {}.",
         name);
  }
}

Driver load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    fail(ErrorCode::unsupported, "cannot use a GPU: there is no NVIDIA driver ({}).", dlerror());
  }
  Driver driver;
#define SHOAL_QUOTE(name) #name
#define SHOAL_FIND(name) find(library, SHOAL_QUOTE(name), driver.name);
  SHOAL_DRIVER_FUNCTIONS(SHOAL_FIND)
  driver.check(driver.cuInit(0), "start the NVIDIA driver");
  return driver;
}

}  // namespace

const Driver& Driver::get() {
  static const Driver driver = load();
  return driver;
}

void Driver::check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* text = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &text);
  const bool is_lacking = result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_NOT_SUPPORTED ||
                          result == CUDA_ERROR_NO_BINARY_FOR_GPU ||
                          result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  fail(is_lacking ? ErrorCode::unsupported : ErrorCode::system, "cannot {}: {} ({}).", action,
       text != nullptr ? text : "unknown error", name != nullptr ? name : "no name");
}

}  // namespace shoal::detail::gpu
