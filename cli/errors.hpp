// The errors that end a command.
#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include "commands.hpp"
#include "shoal/error.hpp"

namespace shoal::cli {

// Throws the error for bad input, after which the command exits with `exit_bad_input`.
template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> text, Arguments&&... arguments) {
  throw Error(ErrorCode::invalid_argument,
              fmt::format(text, std::forward<Arguments>(arguments)...));
}

// Returns a system call's result, or throws "cannot `purpose`" if the call failed.
template <class Result>
Result checked(Result result, const char* purpose) {
  if (result >= 0) return result;
  throw Error(ErrorCode::system, fmt::format("cannot {}: {}.", purpose, std::strerror(errno)));
}

// Prints the error, and returns the exit status for it.
inline int report(const std::exception& error) {
  std::fputs(fmt::format("shoal: {}\n", error.what()).c_str(), stderr);
  const auto* ours = dynamic_cast<const Error*>(&error);
  const bool bad_input = ours != nullptr && (ours->code() == ErrorCode::invalid_argument ||
                                             ours->code() == ErrorCode::unsupported);
  return bad_input ? exit_bad_input : exit_failed;
}

}  // namespace shoal::cli
