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

// One outcome, as each of the three APIs reports it.
struct ResultCodes {
  aclError acl;
  HcclResult hccl;
  aclnnStatus aclnn = ACLNN_ERR_RUNTIME_ERROR;
};

namespace codes {
inline constexpr aclnnStatus bad_param = ACLNN_ERR_PARAM_INVALID;
inline constexpr ResultCodes null{ACL_ERROR_INVALID_PARAM, HCCL_E_PTR, ACLNN_ERR_PARAM_NULLPTR};
inline constexpr ResultCodes invalid{ACL_ERROR_INVALID_PARAM, HCCL_E_PARA, bad_param};
// A handle or buffer that is not what the call needs, or ranks that disagree.
inline constexpr ResultCodes unusable{ACL_ERROR_RT_PARAM_INVALID, HCCL_E_PARA, bad_param};
inline constexpr ResultCodes no_such_device{ACL_ERROR_RT_INVALID_DEVICEID, HCCL_E_PARA, bad_param};
inline constexpr ResultCodes file{ACL_ERROR_INVALID_PARAM, HCCL_E_OPEN_FILE_FAILURE, bad_param};
inline constexpr ResultCodes unsupported{ACL_ERROR_RT_FEATURE_NOT_SUPPORT, HCCL_E_NOT_SUPPORT,
                                         bad_param};
inline constexpr ResultCodes no_context{ACL_ERROR_RT_CONTEXT_NULL, HCCL_E_RUNTIME};
inline constexpr ResultCodes repeated{ACL_ERROR_REPEAT_INITIALIZE, HCCL_E_UNAVAIL};
inline constexpr ResultCodes memory{ACL_ERROR_RT_MEMORY_ALLOCATION, HCCL_E_MEMORY};
inline constexpr ResultCodes timeout{ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, HCCL_E_TIMEOUT};
inline constexpr ResultCodes remote{ACL_ERROR_INTERNAL_ERROR, HCCL_E_REMOTE};
inline constexpr ResultCodes system{ACL_ERROR_INTERNAL_ERROR, HCCL_E_SYSCALL};
inline constexpr ResultCodes internal{ACL_ERROR_INTERNAL_ERROR, HCCL_E_INTERNAL};
}  // namespace codes

struct ApiError : std::runtime_error {
  ApiError(ResultCodes result, const std::string& text) : runtime_error(text), result(result) {}
  ResultCodes result;
};

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(ResultCodes result,
                                                   fmt::format_string<const Args&...> format,
                                                   const Args&... args) {
  throw ApiError(result, fmt::vformat(format, fmt::make_format_args(args...)));
}

template <class T>
T& require(T* pointer, std::string_view name) {
  if (pointer == nullptr) refuse(codes::null, "{} is null.", name);
  return *pointer;
}

// Checks a value of an enum that runs from 0 to `last`.
inline void check_enum(int value, int last, std::string_view type) {
  if (value < 0 || value > last) refuse(codes::invalid, "{} is not a valid {}.", value, type);
}

template <class T>
[[noreturn]] void refuse_handle(const void* handle) {
  if (handle == nullptr) refuse(codes::null, "the {} is null.", T::kind);
  refuse(codes::unusable, "{} is not a valid {}: it was destroyed, or never was one.", handle,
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
