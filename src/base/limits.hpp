// The limits on a process's memory. The kernel enforces some of them with a signal or by killing,
// so they are checked before memory is taken. Each failure is an error that names the limit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace shoal::detail {

// `ulimit -f` in bytes. It applies to files in memory too.
std::uint64_t file_size_limit();
// Throws unless a file may reach that size. Going over would raise SIGXFSZ.
void check_file_size(std::uint64_t bytes);

// A sentence that names `ulimit -v` or `ulimit -d`, after a space. Empty if neither is set.
std::string describe_address_limits();

// Guards the taking of some memory against the limits of this process's control groups and against
// the machine's size. Other processes may be taking memory too, so it checks again along the way.
class MemoryCheck {
 public:
  // Throws unless `bytes` more would fit.
  explicit MemoryCheck(std::size_t bytes);
  // Call it before taking each piece. Throws if the rest has ceased to fit.
  void take(std::size_t bytes);

 private:
  void check();

  std::size_t total_;
  std::size_t taken_ = 0;
  std::size_t next_check_;
};

}  // namespace shoal::detail
