#include "ascend_name.hpp"

#include <dlfcn.h>

#include "errors.hpp"

namespace shoal::pytorch {
namespace {

template <class Function>
Function* ascend_function(const std::string& library, const char* name) {
  void* const handle = dlopen(library.c_str(), RTLD_NOW);
  void* const found = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (found == nullptr) fail(ErrorCode::unsupported, "get_hccl_comm_name: ", dlerror(), ".");
  return reinterpret_cast<Function*>(found);
}

}  // namespace

AscendName::AscendName(const std::string& library, const Communicator& group, std::string name,
                       int device)
    : name_(std::move(name)),
      device_(device),
      release_(ascend_function<void(const char*, int)>(library, "shoal_release_communicator")) {
  const auto adopt =
      ascend_function<int(const void*, const char*, int)>(library, "shoal_adopt_communicator");
  if (adopt(&group, name_.c_str(), device) == 0) return;
  const char* const cause = ascend_function<const char*()>(library, "shoal_aclGetRecentErrMsg")();
  fail(ErrorCode::invalid_argument, "get_hccl_comm_name: ", cause != nullptr ? cause : name_);
}

}  // namespace shoal::pytorch
