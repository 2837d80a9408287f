// `shoal status`, once or again each second.
#include "shoal/status.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "commands.hpp"
#include "errors.hpp"

namespace shoal::cli {
namespace {

// Keeps the lines that fit the terminal, since the findings are at the top and would scroll away.
std::string fit_to_terminal(const std::string& text) {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row < 3 || size.ws_col == 0)
    return text;
  std::size_t rows = 0;
  for (std::size_t start = 0, end = 0; (end = text.find('\n', start)) != text.npos;
       start = end + 1) {
    rows += std::max<std::size_t>(1, (end - start + size.ws_col - 1) / size.ws_col);
    if (rows + 2 > size.ws_row) return text.substr(0, start) + "...\n";
  }
  return text;
}

}  // namespace

int status(const StatusOptions& options) {
  const StatusFormat format = options.json ? StatusFormat::json : StatusFormat::text;
  if (!options.watch) {
    fmt::print("{}", job_status(options.pid, format));
    return 0;
  }
  const bool redraws = !options.json && isatty(STDOUT_FILENO) != 0;
  bool is_first = true;
  watch_job(options.pid, format, [&](const std::string& report) {
    if (redraws) {
      fmt::print("\x1b[H\x1b[J{}", fit_to_terminal(report));
    } else {
      fmt::print("{}{}", options.json || std::exchange(is_first, false) ? "" : "\n", report);
    }
    checked(std::fflush(stdout), "write the output");
    return true;
  });
  return 0;
}

}  // namespace shoal::cli
