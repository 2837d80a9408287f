#include "errors.hpp"

#include <array>
#include <new>

#include "shoal/error.hpp"

namespace shoal::ascend {
namespace {

// No thread-local here has a destructor, since a program's static destructors may call us later.
thread_local std::array<char, 2048> recent_message{};

ResultCodes codes_of(const std::exception& exception) {
  if (const auto* api_error = dynamic_cast<const ApiError*>(&exception)) return api_error->result;
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr) return codes::memory;
  const auto* error = dynamic_cast<const Error*>(&exception);
  if (error == nullptr) return codes::internal;
  switch (error->code()) {
    case ErrorCode::invalid_argument: return codes::invalid;
    case ErrorCode::unsupported: return codes::unsupported;
    case ErrorCode::mismatch:
    case ErrorCode::forked: return codes::unusable;
    case ErrorCode::timeout: return codes::timeout;
    case ErrorCode::peer_died:
    case ErrorCode::peer_left:
    case ErrorCode::cancelled:
    case ErrorCode::aborted: return codes::remote;
    case ErrorCode::system: return codes::system;
  }
  return codes::internal;
}

}  // namespace

ResultCodes report(std::string_view function, const std::exception& error) noexcept {
  const std::string_view text = error.what();
  const bool is_named = text.starts_with(function);
  *fmt::format_to_n(recent_message.data(), recent_message.size() - 1, "{}{}{}",
                    is_named ? "" : function, is_named ? "" : ": ", text)
       .out = '\0';
  return codes_of(error);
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
