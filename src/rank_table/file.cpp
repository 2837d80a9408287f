#include "rank_table/file.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/fail.hpp"
#include "rank_table/source.hpp"
#include "support/clock.hpp"
#include "support/descriptor.hpp"

namespace shoal::detail::rank_table {
namespace {

using std::chrono::milliseconds;

bool wait_for_input(const Descriptor& file, milliseconds limit) {
  const auto deadline = Clock::now() + limit;
  pollfd request{file.get(), POLLIN, 0};
  while (true) {
    const auto left = std::chrono::ceil<milliseconds>(deadline - Clock::now()).count();
    const int ready = poll(&request, 1, std::max(0, static_cast<int>(left)));
    if (ready >= 0 || errno != EINTR) return ready > 0;
  }
}

[[noreturn]] void refuse_unreadable(std::string_view name) {
  const std::string reason = std::generic_category().message(errno);
  refuse_file(name, "cannot read the file: " + reason + ".");
}

void check_size(std::string_view name, std::size_t bytes) {
  if (bytes <= max_bytes) return;
  refuse_file(name, fmt::format("the file is larger than the limit of {} MiB.", max_bytes >> 20));
}

}  // namespace

std::string read_file(const std::filesystem::path& path, milliseconds idle_timeout) {
  const std::string& name = path.native();
  if (name.empty()) fail(ErrorCode::invalid_argument, "the path of the rank table is empty.");

  // Without O_NONBLOCK, opening a named pipe that has no writer would never return.
  const Descriptor file(open(name.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) refuse_unreadable(name);
  if (S_ISDIR(status.st_mode)) refuse_file(name, "this is a directory. Name the JSON file in it.");
  check_size(name, status.st_size);
  // A writer that was started together with this process may not have opened its end yet.
  if (S_ISFIFO(status.st_mode)) wait_for_input(file, std::chrono::seconds(1));

  std::string bytes;
  bytes.reserve(status.st_size);
  std::string block(std::size_t{64} << 10, '\0');
  while (const ssize_t count = read(file.get(), block.data(), block.size())) {
    if (count > 0) {
      check_size(name, bytes.size() + count);
      bytes.append(block, 0, count);
    } else if (errno == EAGAIN) {
      if (wait_for_input(file, idle_timeout)) continue;
      refuse_file(name, fmt::format("the pipe is still open, but nothing has arrived for {} s.",
                                    Seconds(idle_timeout).count()));
    } else if (errno != EINTR) {
      refuse_unreadable(name);
    }
  }
  if (bytes.empty() && S_ISFIFO(status.st_mode)) {
    refuse_file(name, "the pipe is empty, and no process is writing to it.");
  }
  return bytes;
}

}  // namespace shoal::detail::rank_table
