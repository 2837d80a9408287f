// Throws a `shoal::Error` with a formatted message. The code stays out of line, off the fast path.
#pragma once

#include <fmt/core.h>

#include <string_view>

#include "shoal/error.hpp"

namespace shoal::detail {

[[noreturn]] void throw_error(ErrorCode code, fmt::string_view format, fmt::format_args args);

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code,
                                                 fmt::format_string<const Args&...> format,
                                                 const Args&... args) {
  throw_error(code, format, fmt::make_format_args(args...));
}

// Throws "cannot <action>: <errno's text>", and names the resource limit that may be the cause.
[[noreturn]] void fail_system(std::string_view action);

}  // namespace shoal::detail
