#include "errors.hpp"

#include <array>
#include <new>

#include "shoal/error.hpp"

namespace shoal::ascend {
namespace {

// No thread-local here has a destructor, since a program's static destructors may call us later.
thread_local std::array<char, 2048> recent_message{};

ErrorKind kind_of(const std::exception& exception) {
  if (const auto* api_error = dynamic_cast<const ApiError*>(&exception)) return api_error->kind;
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr) return ErrorKind::memory;
  const auto* error = dynamic_cast<const Error*>(&exception);
  if (error == nullptr) return ErrorKind::internal;
  switch (error->code()) {
    case ErrorCode::invalid_argument: return ErrorKind::invalid;
    case ErrorCode::unsupported: return ErrorKind::unsupported;
    case ErrorCode::mismatch:
    case ErrorCode::forked: return ErrorKind::unusable;
    case ErrorCode::timeout: return ErrorKind::timeout;
    case ErrorCode::peer_died:
    case ErrorCode::peer_left:
    case ErrorCode::cancelled:
    case ErrorCode::aborted: return ErrorKind::remote;
    case ErrorCode::system: return ErrorKind::system;
  }
  return ErrorKind::internal;
}

ResultCodes codes_of(ErrorKind kind) {
  constexpr aclnnStatus invalid = ACLNN_ERR_PARAM_INVALID;
  constexpr aclnnStatus runtime = ACLNN_ERR_RUNTIME_ERROR;
  switch (kind) {
    case ErrorKind::null: return {ACL_ERROR_INVALID_PARAM, HCCL_E_PTR, ACLNN_ERR_PARAM_NULLPTR};
    case ErrorKind::invalid: return {ACL_ERROR_INVALID_PARAM, HCCL_E_PARA, invalid};
    case ErrorKind::unusable: return {ACL_ERROR_RT_PARAM_INVALID, HCCL_E_PARA, invalid};
    case ErrorKind::no_such_device: return {ACL_ERROR_RT_INVALID_DEVICEID, HCCL_E_PARA, invalid};
    case ErrorKind::no_context: return {ACL_ERROR_RT_CONTEXT_NULL, HCCL_E_RUNTIME, runtime};
    case ErrorKind::repeated: return {ACL_ERROR_REPEAT_INITIALIZE, HCCL_E_UNAVAIL, runtime};
    case ErrorKind::unsupported:
      return {ACL_ERROR_RT_FEATURE_NOT_SUPPORT, HCCL_E_NOT_SUPPORT, invalid};
    case ErrorKind::memory: return {ACL_ERROR_RT_MEMORY_ALLOCATION, HCCL_E_MEMORY, runtime};
    case ErrorKind::file: return {ACL_ERROR_INVALID_PARAM, HCCL_E_OPEN_FILE_FAILURE, invalid};
    case ErrorKind::timeout: return {ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, HCCL_E_TIMEOUT, runtime};
    case ErrorKind::remote: return {ACL_ERROR_INTERNAL_ERROR, HCCL_E_REMOTE, runtime};
    case ErrorKind::system: return {ACL_ERROR_INTERNAL_ERROR, HCCL_E_SYSCALL, runtime};
    case ErrorKind::internal: break;
  }
  return {ACL_ERROR_INTERNAL_ERROR, HCCL_E_INTERNAL, runtime};
}

}  // namespace

ResultCodes report(std::string_view function, const std::exception& error) noexcept {
  const std::string_view text = error.what();
  const bool is_named = text.starts_with(function);
  *fmt::format_to_n(recent_message.data(), recent_message.size() - 1, "{}{}{}",
                    is_named ? "" : function, is_named ? "" : ": ", text)
       .out = '\0';
  return codes_of(kind_of(error));
}

}  // namespace shoal::ascend

const char* aclGetRecentErrMsg() { return shoal::ascend::recent_message.data(); }

const char* HcclGetErrorString(HcclResult code) {
  static constexpr std::array<const char*, HCCL_E_RESERVED> texts = {
      "no error",
      "invalid parameter",
      "null pointer",
      "out of memory",
      "internal error",
      "not supported",
      "not found",
      "resource unavailable",
      "a system call failed",
      "timeout",
      "cannot open a file",
      "cannot connect over TCP",
      "cannot connect over RoCE",
      "a TCP transfer failed",
      "a RoCE transfer failed",
      "a runtime call failed",
      "a driver call failed",
      "a profiling call failed",
      "a CCE call failed",
      "network failure",
      "try again",
      "a rank died, left or aborted"};
  return static_cast<unsigned>(code) < texts.size() ? texts[code] : "unknown error";
}
