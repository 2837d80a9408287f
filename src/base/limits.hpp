// Checks the limits on a process's memory before it allocates, since the kernel enforces some of
// them with a signal or the OOM killer. Each failure is an error that names the limit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace shoal::detail {

// `ulimit -f` in bytes. It also applies to memfd files.
std::uint64_t file_size_limit();
// Throws unless a file may grow to that size. Exceeding the limit would raise SIGXFSZ.
void check_file_size(std::uint64_t bytes);

// Whether `ulimit -v` is set.
bool has_address_limit();
// Text to append to an error, naming `ulimit -v` and `ulimit -d`. Empty if neither is set.
std::string describe_address_limits();

// Checks one allocation against this process's cgroup limits and the machine's RAM. Other processes
// may be allocating too, so a large allocation is made in pieces and checked again along the way.
class MemoryCheck {
 public:
  // Throws unless `bytes` more would fit.
  explicit MemoryCheck(std::size_t bytes);
  // Call it before allocating each piece. Throws if the remainder no longer fits.
  void take(std::size_t bytes);

 private:
  void check();

  std::size_t total_;
  std::size_t taken_ = 0;
  std::size_t next_check_;
};

}  // namespace shoal::detail
