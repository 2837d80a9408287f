// Argument checks and errors. Inside this library a failure is an exception, which the C functions
// turn into a result code and a message.
#pragma once

#include <acl/acl.h>
#include <aclnn/acl_meta.h>
#include <fmt/core.h>
#include <hccl/hccl.h>

#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

#include "support/handles.hpp"

namespace shoal::ascend {

// Each kind has a code in each of ACL, HCCL and aclnn.
enum class ErrorKind {
  null,
  invalid,
  unusable,  // A handle or buffer that is not what the call needs, or ranks that disagree.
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

struct ApiError : std::runtime_error {
  ApiError(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind(kind) {}
  ErrorKind kind;
};

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(ErrorKind kind,
                                                   fmt::format_string<const Args&...> format,
                                                   const Args&... args) {
  throw ApiError(kind, fmt::vformat(format, fmt::make_format_args(args...)));
}

template <class T>
T& require(T* pointer, std::string_view name) {
  if (pointer == nullptr) refuse(ErrorKind::null, "{} is null.", name);
  return *pointer;
}

// Checks a value of an enum that runs from 0 to `last`.
inline void check_enum(int value, int last, std::string_view type) {
  if (value < 0 || value > last) refuse(ErrorKind::invalid, "{} is not a valid {}.", value, type);
}

template <class T>
[[noreturn]] void refuse_handle(const void* handle) {
  if (handle == nullptr) refuse(ErrorKind::null, "the {} is null.", T::kind);
  refuse(ErrorKind::unusable, "{} is not a valid {}: it was destroyed, or never was one.", handle,
         T::kind);
}

// These two refuse a handle that is not in `HandleTable<T>`. `T::kind` names the type in the error.
template <class T>
std::shared_ptr<T> object_of(const void* handle) {
  if (auto object = HandleTable<T>::find(handle)) return object;
  refuse_handle<T>(handle);
}
template <class T>
std::shared_ptr<T> remove_object(const void* handle) {
  if (auto object = HandleTable<T>::remove(handle)) return object;
  refuse_handle<T>(handle);
}

struct ResultCodes {
  aclError acl;
  HcclResult hccl;
  aclnnStatus aclnn;
};

// Returns the error's codes, and keeps its message for `aclGetRecentErrMsg`.
ResultCodes report(std::string_view function, const std::exception& error) noexcept;

// Runs the body of a C function. Only the thread's cancellation unwinds through it.
template <class Body>
ResultCodes guarded(const char* function, const Body& body) {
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
