#include "interrupts.hpp"

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <cstdlib>
#include <exception>
#include <stdexcept>
#include <thread>

#include "completers.hpp"
#include "sequencer.hpp"

namespace shoal::pytorch {
namespace {

constexpr std::chrono::milliseconds check_period(25);

// Once Python finalises, it may end any other thread that asks for the GIL, by unwinding its stack.
// PyTorch asks in a destructor, so a daemon thread that returns from a call would abort the
// process. Such a thread sleeps instead, as it does in later versions of Python.
void spare_daemon_threads() {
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

bool is_main_thread() { return gettid() == getpid(); }

void check_interrupts() {
  sequencer::note_blocked();
  if (completers::is_delaying_exit()) throw std::runtime_error("Shoal: Python is exiting.");
  if (!is_main_thread() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

void interrupt(const Carrier& carrier) {
  carrier.host.interrupt();
  if (carrier.gpu) carrier.gpu->abort();
}

void prepare_for_exit() {
  spare_daemon_threads();
  completers::close();
  sequencer::close();
}

void Event::set() {
  const std::lock_guard lock(mutex_);
  is_set_ = true;
  changed_.notify_all();
}

bool Event::wait_until(Clock::time_point deadline) {
  while (!is_set_) {
    const Clock::time_point now = Clock::now();
    if (now >= deadline) return false;
    std::unique_lock lock(mutex_);
    if (changed_.wait_until(lock, std::min(deadline, now + check_period), [&] { return is_set(); }))
      break;
    lock.unlock();
    check_interrupts();
  }
  return true;
}

}  // namespace shoal::pytorch
