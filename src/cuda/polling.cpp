#include "cuda/polling.hpp"

#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "base/interrupt.hpp"
#include "base/log.hpp"
#include "support/thread.hpp"

namespace shoal::detail::gpu {
namespace {

// A sleep takes at least 50 microseconds, which would double a short wait.
void pause_since(Clock::time_point start) {
  const Seconds pause = pause_after(Clock::now() - start);
  pause < Seconds(50e-6) ? std::this_thread::yield() : std::this_thread::sleep_for(pause);
}

}  // namespace

void poll_interruptibly(const std::function<bool()>& condition) {
  const Clock::time_point start = Clock::now();
  for (Clock::time_point checked = start; !condition(); pause_since(start)) {
    if (Clock::now() - checked < std::chrono::milliseconds(25)) continue;
    check_interrupt();
    checked = Clock::now();
  }
}

bool poll_for(Seconds limit, const std::function<bool()>& condition) {
  for (const Clock::time_point start = Clock::now(); !condition(); pause_since(start)) {
    if (Clock::now() - start >= limit) return false;
  }
  return true;
}

struct PollingThread::State {
  State(const char* name, Poll poll) : name(name), poll(std::move(poll)) {}

  const char* const name;
  const Poll poll;
  std::mutex mutex;
  std::condition_variable changed;
  bool is_woken = false;
  bool is_stopped = false;
  std::thread thread;
};

PollingThread::PollingThread(const char* name, Poll poll)
    : state_(std::make_shared<State>(name, std::move(poll))) {}

void PollingThread::wake() {
  const std::lock_guard lock(state_->mutex);
  if (state_->is_stopped) return;
  state_->is_woken = true;
  if (state_->thread.joinable()) return state_->changed.notify_one();
  state_->thread = start_thread(state_->name, [state = state_] { run(*state); });
}

void PollingThread::stop() {
  // A forked child has no such thread, and its copy of the thread's reference keeps the state.
  if (fork_.forked()) return;
  std::unique_lock lock(state_->mutex);
  state_->is_stopped = true;
  std::thread thread = std::move(state_->thread);
  state_->changed.notify_one();
  lock.unlock();
  if (!thread.joinable()) return;
  const NoCancellation no_cancellation;
  thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
}

void PollingThread::run(State& state) {
  const auto is_signalled = [&] { return state.is_woken || state.is_stopped; };
  std::unique_lock lock(state.mutex);
  while (!state.is_stopped) {
    state.is_woken = false;
    lock.unlock();
    std::optional<Seconds> pause = Seconds(0.025);
    try {
      pause = state.poll();
    } catch (const std::exception& error) {
      warn(error.what());
    }
    lock.lock();
    if (pause) {
      state.changed.wait_for(lock, *pause, is_signalled);
    } else {
      state.changed.wait(lock, is_signalled);
    }
  }
}

}  // namespace shoal::detail::gpu
