#include "interrupts.hpp"

#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <stdexcept>
#include <thread>

#include "completion_pool.hpp"
#include "sequencer.hpp"

namespace shoal::pytorch {
namespace {

// Once Python finalises, it may end any other thread that asks for the GIL, by unwinding its stack.
// PyTorch asks in a destructor, so a daemon thread that returns from a call would abort the
// process. Such a thread sleeps instead, as it does in later versions of Python.
void park_daemon_threads_at_exit() {
  static const std::thread::id exiting = std::this_thread::get_id();
  static const std::terminate_handler earlier = std::set_terminate([] {
    if (Py_IsInitialized() == 0 && std::this_thread::get_id() != exiting) {
      for (;;) pause();
    }
    earlier();
    std::abort();
  });
}

}  // namespace

// glibc has had gettid only since 2.30.
bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }

void check_interrupts() {
  sequencer::note_blocked();
  if (completion_pool::is_delaying_exit()) throw std::runtime_error("Shoal: Python is exiting.");
  if (!is_main_thread() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

void interrupt(const Communicators& comms) {
  comms.host.interrupt();
  if (comms.gpu) comms.gpu->abort();
}

void prepare_for_exit() {
  park_daemon_threads_at_exit();
  completion_pool::close();
  sequencer::close();
}

bool wait_interruptibly(const Completion& completion, Clock::time_point deadline) {
  while (!completion.done()) {
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return false;
    if (completion.wait_until(std::min(deadline, now + interrupt_check_period))) break;
    check_interrupts();
  }
  return true;
}

void mark_done(Completion& completion, std::exception_ptr error) {
  completion.set_error(std::move(error));
  completion.set_done();
  completion.notify([](const auto& callback, const auto& result) { callback(result); });
}

}  // namespace shoal::pytorch
