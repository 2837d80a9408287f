#include "completers.hpp"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

namespace shoal::pytorch::completers {
namespace {

// Beyond these, a thread joins in only while no task ends. Most then just wait for the GIL.
constexpr int eager_threads = 4;
constexpr std::chrono::milliseconds stall_period(20);

thread_local bool is_completer = false;

struct Pool {
  void serve();
  // Under the lock. One thread at a time is on its way, and it summons the next.
  void summon();

  std::mutex mutex;
  std::condition_variable has_tasks;
  std::condition_variable is_idle;
  std::deque<std::function<void()>> tasks;
  int spare_threads = 0;
  int running = 0;
  std::uint64_t finished = 0;
  std::optional<std::chrono::steady_clock::time_point> closing_since;
  bool is_closed = false;
};

// Nobody is there to catch what a future or its callback throws.
void run(const std::function<void()>& task) {
  try {
    task();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shoal warn: completing a future failed: %s\n", error.what());
  }
}

void Pool::summon() {
  if (spare_threads > 0) return has_tasks.notify_one();
  try {
    std::thread(&Pool::serve, this).detach();
    ++spare_threads;
  } catch (const std::system_error&) {
    if (running == 0) throw;
  }
}

void Pool::serve() {
  pthread_setname_np(pthread_self(), "shoal-futures");
  is_completer = true;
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
    if (!tasks.empty()) summon();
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

// Never destroyed, as its threads never end. A forked child has none of them, and starts afresh.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

void post(std::function<void()> task) {
  Pool& all = pool();
  const std::lock_guard lock(all.mutex);
  all.tasks.push_back(std::move(task));
  if (!all.is_closed) all.summon();
}

void close() {
  Pool& all = pool();
  std::unique_lock lock(all.mutex);
  all.closing_since = std::chrono::steady_clock::now();
  all.is_idle.wait(lock, [&] { return all.running == 0; });
  all.is_closed = true;
}

bool is_delaying_exit() {
  if (!is_completer) return false;
  Pool& all = pool();
  const std::lock_guard lock(all.mutex);
  return all.closing_since &&
         std::chrono::steady_clock::now() - *all.closing_since > std::chrono::seconds(1);
}

bool are_closed() {
  Pool& all = pool();
  const std::lock_guard lock(all.mutex);
  return all.is_closed;
}

}  // namespace shoal::pytorch::completers
