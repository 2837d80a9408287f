#include "completion_pool.hpp"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "process_local.hpp"
#include "support/clock.hpp"
#include "support/thread.hpp"

namespace shoal::pytorch::completion_pool {
namespace {

// Further threads start a task only if none finishes for a while. Most would just wait for the GIL.
constexpr int eager_threads = 4;
constexpr std::chrono::milliseconds stall_period(20);

thread_local bool is_pool_thread = false;

// The signal mask of the thread that loaded the adapter. Python callbacks run with it, since a
// process that one of them starts would otherwise inherit a mask that blocks every signal.
const sigset_t program_signal_mask = [] {
  sigset_t mask;
  pthread_sigmask(SIG_BLOCK, nullptr, &mask);
  return mask;
}();

struct ThreadPool {
  void serve();
  // Wakes or starts one thread, which in turn wakes the next. The caller holds the lock.
  void wake_thread();

  std::mutex mutex;
  std::condition_variable has_tasks;
  std::condition_variable is_idle;
  std::deque<std::function<void()>> tasks;
  int spare_threads = 0;
  int running = 0;
  std::uint64_t finished = 0;
  std::optional<Clock::time_point> closing_since;
  bool is_closed = false;
};

// No caller could catch what a future or its callback throws, so it is only printed.
void run(const std::function<void()>& task) {
  try {
    task();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shoal warn: completing a future failed: %s\n", error.what());
  }
}

void ThreadPool::wake_thread() {
  if (spare_threads > 0) return has_tasks.notify_one();
  try {
    start_thread("shoal-futures", [this] { serve(); }).detach();
    ++spare_threads;
  } catch (const Error&) {
    if (running == 0) throw;
  }
}

void ThreadPool::serve() {
  pthread_sigmask(SIG_SETMASK, &program_signal_mask, nullptr);
  is_pool_thread = true;
  std::unique_lock lock(mutex);
  for (bool was_working = false;;) {
    if (tasks.empty()) was_working = false;
    has_tasks.wait(lock, [&] { return !tasks.empty() && !is_closed; });
    if (running >= eager_threads && !was_working) {
      const std::uint64_t before = finished;
      lock.unlock();
      std::this_thread::sleep_for(stall_period);
      lock.lock();
      if (finished != before || tasks.empty() || is_closed) continue;
    }
    std::function<void()> task = std::move(tasks.front());
    tasks.pop_front();
    --spare_threads;
    ++running;
    if (!tasks.empty()) wake_thread();
    lock.unlock();
    run(task);
    task = nullptr;
    lock.lock();
    ++finished;
    was_working = true;
    if (--running == 0) is_idle.notify_all();
    if (spare_threads >= 2 && tasks.empty()) return;
    ++spare_threads;
  }
}

}  // namespace

void post(std::function<void()> task) {
  auto& pool = process_local<ThreadPool>();
  const std::lock_guard lock(pool.mutex);
  pool.tasks.push_back(std::move(task));
  if (!pool.is_closed) pool.wake_thread();
}

void close() {
  auto& pool = process_local<ThreadPool>();
  std::unique_lock lock(pool.mutex);
  pool.closing_since = Clock::now();
  pool.is_idle.wait(lock, [&] { return pool.running == 0; });
  pool.is_closed = true;
}

bool is_delaying_exit() {
  if (!is_pool_thread) return false;
  auto& pool = process_local<ThreadPool>();
  const std::lock_guard lock(pool.mutex);
  return pool.closing_since && Clock::now() - *pool.closing_since > std::chrono::seconds(1);
}

bool is_closed() {
  auto& pool = process_local<ThreadPool>();
  const std::lock_guard lock(pool.mutex);
  return pool.is_closed;
}

}  // namespace shoal::pytorch::completion_pool
