// Pipes to other processes, and what /proc says about them. Where /proc is missing, or belongs to
// another PID namespace, the queries find nothing.
#pragma once

#include <sys/types.h>

#include <vector>

#include "support/descriptor.hpp"

namespace shoal::cli {

struct Pipe {
  static Pipe make();

  Descriptor reader;
  Descriptor writer;
};
// The caller's children, their children and so on.
std::vector<pid_t> descendants();

bool ignores(pid_t pid, int signal);

// Whether the kernel has begun to end the process. Its peers can notice that long before its
// parent is told, which waits for its memory to be freed or its core to be dumped.
bool is_ending(pid_t pid);

}  // namespace shoal::cli
