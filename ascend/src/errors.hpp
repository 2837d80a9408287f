// Inside the leaf a failure is an exception. At the boundary it becomes a code and a sentence.
#pragma once

#include <acl/acl.h>
#include <aclnn/acl_meta.h>
#include <fmt/core.h>
#include <hccl/hccl.h>

#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>

namespace shoal::ascend {

// Each has a code in each of the three interfaces.
enum class Fault {
  null,
  invalid,
  unfit,  // A handle or buffer that is not what the call needs, or ranks that disagree.
  no_such_device,
  no_context,
  repeated,
  unsupported,
  memory,
  file,
  timeout,
  remote,
  system,
  internal,
};

struct Refusal : std::runtime_error {
  Refusal(Fault fault, const std::string& sentence) : std::runtime_error(sentence), fault(fault) {}
  Fault fault;
};

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(Fault fault,
                                                   fmt::format_string<const Args&...> format,
                                                   const Args&... args) {
  throw Refusal(fault, fmt::vformat(format, fmt::make_format_args(args...)));
}

template <class T>
T& require(T* pointer, std::string_view name) {
  if (pointer == nullptr) refuse(Fault::null, "{} is null.", name);
  return *pointer;
}

// For an enum whose values run from 0 to `last`.
inline void check_enum(int value, int last, std::string_view type) {
  if (value < 0 || value > last) refuse(Fault::invalid, "{} is not a valid {}.", value, type);
}

struct Codes {
  aclError acl;
  HcclResult hccl;
  aclnnStatus aclnn;
};

// Keeps its sentence for `aclGetRecentErrMsg`.
Codes report(std::string_view function, const std::exception& error) noexcept;

// Only the cancellation of the thread passes through.
template <class Body>
Codes guarded(const char* function, const Body& body) {
  try {
    body();
    return {ACL_SUCCESS, HCCL_SUCCESS, ACLNN_SUCCESS};
  } catch (const std::exception& error) {
    return report(function, error);
  }
}

template <class Body>
aclError acl_call(const char* function, const Body& body) {
  return guarded(function, body).acl;
}
template <class Body>
HcclResult hccl_call(const char* function, const Body& body) {
  return guarded(function, body).hccl;
}
template <class Body>
aclnnStatus aclnn_call(const char* function, const Body& body) {
  return guarded(function, body).aclnn;
}

}  // namespace shoal::ascend
