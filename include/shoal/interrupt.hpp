// Lets a language runtime, such as Python's, handle its signals while a thread is blocked in Shoal.
#pragma once

#include "shoal/export.hpp"

namespace shoal {

/// A thread that is blocked in a call, a wait or `init` runs `check` about every 25 ms, holding no
/// lock. If `check` throws, the rank does what `Communicator::interrupt` does, and the exception
/// ends the wait. The process has one check, and null removes it. Any thread may set it, without
/// blocking.
SHOAL_API void set_interrupt_check(void (*check)());

}  // namespace shoal
