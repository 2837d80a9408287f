// Lets Python's signal handlers, and Python's exit, end the waits of threads in the adapter.
#pragma once

#include <chrono>
#include <exception>

#include "accelerator.hpp"
#include "shoal/error.hpp"
#include "support/completion.hpp"

namespace shoal::pytorch {

inline constexpr std::chrono::milliseconds interrupt_check_period(25);

// Python runs signal handlers only on the main thread.
bool is_main_thread();

// A blocked thread runs this periodically. On the main thread it runs Python's signal handlers, and
// throws what they raise. It also ends the waits of callbacks that would hold up Python's exit.
void check_interrupts();

// Fails the calls of a thread whose wait was interrupted, and tells the peers.
void interrupt(const Communicators& comms);

// Runs `wait`, and interrupts `comms` if a signal handler raises meanwhile.
template <class Wait>
auto interruptible(const Communicators& comms, const Wait& wait) {
  try {
    return wait();
  } catch (const Error&) {
    throw;
  } catch (const std::exception&) {
    interrupt(comms);
    throw;
  }
}

// Call after all of Python's exit handlers, on the thread that ran them, without the GIL.
void prepare_for_exit();

// Returns whether `completion` is done by `deadline`. Throws what `check_interrupts` throws.
bool wait_interruptibly(const Completion& completion, Clock::time_point deadline);

// Ends `completion`, and runs its callbacks on this thread.
void mark_done(Completion& completion, std::exception_ptr error = nullptr);

}  // namespace shoal::pytorch
