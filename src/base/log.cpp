#include "base/log.hpp"

#include <fmt/core.h>

#include <cstdio>

#include "support/thread.hpp"

namespace shoal::detail {

void print_log_line(std::string_view level, std::string_view text, std::string_view cause) {
  const NoCancellation no_cancellation;
  try {
    // A single write keeps the lines of several ranks from mixing.
    std::fputs(fmt::format("shoal {}: {}{}\n", level, text, cause).c_str(), stderr);
  } catch (const std::bad_alloc&) {
    std::fputs("shoal warn: a message was lost for lack of memory.\n", stderr);
  }
}

}  // namespace shoal::detail
