// Lets a language runtime, such as Python's, handle its signals while a thread is blocked in Shoal.
#pragma once

#include "shoal/export.hpp"

namespace shoal {

/// A thread that is blocked in a call, a wait or a job's start runs `check` about every 25 ms,
/// holding no lock. If that throws, the exception ends the wait, after the rank has done what
/// `Communicator::interrupt` does. There is one check for the process, and null removes it.
SHOAL_API void set_interrupt_check(void (*check)());

}  // namespace shoal
