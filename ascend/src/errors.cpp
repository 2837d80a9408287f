#include "errors.hpp"

#include <array>
#include <new>

#include "shoal/error.hpp"

namespace shoal::ascend {
namespace {

// No thread-local of the leaf has a destructor, since a program's static objects outlive those.
thread_local std::array<char, 2048> recent_sentence{};

Fault fault_of(const std::exception& exception) {
  if (const auto* refusal = dynamic_cast<const Refusal*>(&exception)) return refusal->fault;
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr) return Fault::memory;
  const auto* error = dynamic_cast<const Error*>(&exception);
  if (error == nullptr) return Fault::internal;
  switch (error->code()) {
    case ErrorCode::invalid_argument: return Fault::invalid;
    case ErrorCode::unsupported: return Fault::unsupported;
    case ErrorCode::mismatch:
    case ErrorCode::forked: return Fault::unfit;
    case ErrorCode::timeout: return Fault::timeout;
    case ErrorCode::peer_died:
    case ErrorCode::peer_left:
    case ErrorCode::cancelled:
    case ErrorCode::aborted: return Fault::remote;
    case ErrorCode::system: return Fault::system;
  }
  return Fault::internal;
}

Codes codes_of(Fault fault) {
  constexpr aclnnStatus invalid = ACLNN_ERR_PARAM_INVALID;
  constexpr aclnnStatus runtime = ACLNN_ERR_RUNTIME_ERROR;
  switch (fault) {
    case Fault::null: return {ACL_ERROR_INVALID_PARAM, HCCL_E_PTR, ACLNN_ERR_PARAM_NULLPTR};
    case Fault::invalid: return {ACL_ERROR_INVALID_PARAM, HCCL_E_PARA, invalid};
    case Fault::unfit: return {ACL_ERROR_RT_PARAM_INVALID, HCCL_E_PARA, invalid};
    case Fault::no_such_device: return {ACL_ERROR_RT_INVALID_DEVICEID, HCCL_E_PARA, invalid};
    case Fault::no_context: return {ACL_ERROR_RT_CONTEXT_NULL, HCCL_E_RUNTIME, runtime};
    case Fault::repeated: return {ACL_ERROR_REPEAT_INITIALIZE, HCCL_E_UNAVAIL, runtime};
    case Fault::unsupported: return {ACL_ERROR_RT_FEATURE_NOT_SUPPORT, HCCL_E_NOT_SUPPORT, invalid};
    case Fault::memory: return {ACL_ERROR_RT_MEMORY_ALLOCATION, HCCL_E_MEMORY, runtime};
    case Fault::file: return {ACL_ERROR_INVALID_PARAM, HCCL_E_OPEN_FILE_FAILURE, invalid};
    case Fault::timeout: return {ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, HCCL_E_TIMEOUT, runtime};
    case Fault::remote: return {ACL_ERROR_INTERNAL_ERROR, HCCL_E_REMOTE, runtime};
    case Fault::system: return {ACL_ERROR_INTERNAL_ERROR, HCCL_E_SYSCALL, runtime};
    case Fault::internal: break;
  }
  return {ACL_ERROR_INTERNAL_ERROR, HCCL_E_INTERNAL, runtime};
}

}  // namespace

Codes report(std::string_view function, const std::exception& error) noexcept {
  const std::string_view text = error.what();
  const bool is_named = text.starts_with(function);
  *fmt::format_to_n(recent_sentence.data(), recent_sentence.size() - 1, "{}{}{}",
                    is_named ? "" : function, is_named ? "" : ": ", text)
       .out = '\0';
  return codes_of(fault_of(error));
}

}  // namespace shoal::ascend

const char* aclGetRecentErrMsg() { return shoal::ascend::recent_sentence.data(); }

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
