// A rank's side of jobs.py. It gets requests over a socket and sleeps between them, so that the
// jobs of several libraries can stay alive and take turns.
#pragma once

#include <sched.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace harness {

inline constexpr std::size_t largest_bytes = std::size_t{64} << 20;

struct SampleRequest {
  std::int64_t operation;  // An index into the contender's `operations` in jobs.py.
  std::int64_t bytes;
  std::int64_t calls;
};

struct Reply {
  double mean_seconds;
  std::int64_t wrong_elements;
};

// For ranks that no launcher pins: the calling thread takes one of the cores that it may use.
inline void pin_to_core(int rank) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  int skip = rank % CPU_COUNT(&cores);
  int core = 0;
  while (!CPU_ISSET(core, &cores) || skip-- > 0) ++core;
  CPU_ZERO(&cores);
  CPU_SET(core, &cores);
  sched_setaffinity(0, sizeof cores, &cores);
}

// `refresh` rewrites the input for a call's number, which is 0 for the last.
template <class Library, class Refresh, class Call>
double mean_seconds(Library& library, const SampleRequest& request, Refresh refresh, Call call) {
  using Clock = std::chrono::steady_clock;
  const int calls = static_cast<int>(request.calls);
  const int warm_up = 1 + calls / 8;
  Clock::duration spent{};
  for (int number = warm_up + calls - 1; number >= 0; --number) {
    refresh(number);
    library.barrier();
    const auto start = Clock::now();
    call();
    if (number < calls) spent += Clock::now() - start;
  }
  // No rank's check may take a core from a rank that is still being timed.
  library.barrier();
  return std::chrono::duration<double>(spent).count() / calls;
}

// Returns when jobs.py closes the connection.
template <class Sample>
void serve_requests(const std::string& socket_path, Sample sample) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  socket_path.copy(address.sun_path, sizeof address.sun_path - 1);
  const int connection = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  if (connect(connection, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    throw std::runtime_error("cannot connect to " + socket_path);
  }
  SampleRequest request{};
  while (read(connection, &request, sizeof request) == sizeof request) {
    const Reply reply = sample(request);
    if (write(connection, &reply, sizeof reply) != sizeof reply) break;
  }
  close(connection);
}

}  // namespace harness
