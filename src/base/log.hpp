// Prints the library's log lines to stderr.
#pragma once

#include <string_view>

namespace shoal::detail {

// Prints "shoal <level>: <text><cause>". It never throws, so destructors and handlers may call it.
void print_log_line(std::string_view level, std::string_view text, std::string_view cause = {});

inline void warn(std::string_view text, std::string_view cause = {}) {
  print_log_line("warn", text, cause);
}

}  // namespace shoal::detail
