#include "cuda/member.hpp"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <utility>

#include "base/fail.hpp"
#include "engine/callbacks.hpp"

namespace shoal::detail::gpu {
namespace {

constexpr std::chrono::milliseconds inspection_period(25);

// `cudaStreamPerThread`, which is another stream on every thread.
bool is_per_thread(Stream stream) { return reinterpret_cast<std::uintptr_t>(stream) == 2; }

// Whether the handle has ended, and how.
bool poll(const Handle& handle, bool may_block, std::exception_ptr& outcome) {
  outcome = nullptr;
  try {
    if (!may_block) return handle.test();
    handle.wait();
  } catch (...) {
    outcome = std::current_exception();
  }
  return true;
}

// Whoever happens to run it has no use for its exception.
void tell(const Callback& callback, const std::exception_ptr& error) {
  if (run_callback([&] { callback(error); })) warn("a completion callback threw.");
}

}  // namespace

std::shared_ptr<Member> Member::open(const Communicator& host, const std::shared_ptr<Device>& gpu,
                                     const cuda::Options& options) {
  const auto member = std::make_shared<Member>(host, gpu, options);
  std::shared_ptr<Member> handle(member.get(), [held = member](Member* /*member*/) mutable {
    if (held->fork_.forked()) {
      // The child has neither the threads nor the device.
      held->abandoned_ = held;
    } else if (this_thread_state.in_callback) {
      // Closing blocks, perhaps for the very steps from which the callback was run.
      try {
        std::thread(&Member::close, held).detach();
      } catch (const std::exception& error) {
        warn("a CUDA communicator stays open, for want of a thread: ", error.what());
        held->abandoned_ = held;
      }
    } else {
      held->close();
    }
    held = nullptr;
  });
  member->side_stream_ = gpu->make_stream();
  try {
    if (!member->site_.board.within_process())
      member->watchdog_ = std::thread(&Member::watch, member);
  } catch (const std::system_error& error) {
    fail(ErrorCode::system, "cannot start a thread: {}", error.what());
  }
  return handle;
}

Member::Member(const Communicator& host, const std::shared_ptr<Device>& gpu,
               const cuda::Options& options)
    : site_(host, gpu, options) {}

Site& Member::site() {
  Membership::of(site_.carrier)->check_process();
  return site_;
}

void Member::refuse_capture(Stream stream) {
  Device& device = site().device;
  try {
    if (!device.is_capturing(stream)) return;
  } catch (const Error& error) {
    // Otherwise the stream is a bad argument.
    if (device.is_broken()) fail_on_device(error);
    throw;
  }
  fail(ErrorCode::unsupported,
       "the stream is being captured into a CUDA graph, but ranks must meet on the host in every "
       "call.");
}

void Member::run(std::span<const Call> calls, Stream stream) {
  check_may_block();
  // Steps may run on other threads.
  if (is_per_thread(stream)) return join(*start(calls, stream), stream);
  refuse_capture(stream);
  const std::shared_ptr<Task> task = submit(calls, stream, nullptr);
  wait(*task);
  if (task->error) std::rethrow_exception(task->error);
}

std::shared_ptr<Task> Member::start(std::span<const Call> calls, Stream after) {
  refuse_capture(after);
  return submit(calls, side_stream_, site_.pools->record(after));
}

std::shared_ptr<Task> Member::submit(std::span<const Call> calls, Stream stream,
                                     const SharedEvent& start) {
  auto task = std::make_shared<Task>();
  task->unfinished = calls.size();
  task->is_async = start != nullptr;
  task->ended = calls.empty();
  // All are checked before any starts.
  Entries added;
  for (const Call& call : calls) added.emplace_back(site_, call, stream, start).task = task;

  while (!added.empty()) {
    const auto entry = added.begin();
    const bool is_collective = entry->meeting.is_collective();
    std::unique_lock lock(mutex_);
    const bool starts = !is_collective || collectives_.empty();
    Entries& list = is_collective ? collectives_ : transfers_;
    list.splice(list.end(), added, entry);
    lock.unlock();
    if (starts) advance(entry, nullptr, !task->is_async && calls.size() == 1);
  }
  return task;
}

void Member::advance(Entries::iterator entry, std::exception_ptr outcome, bool may_block) {
  Endings ended;
  for (;;) {
    const std::optional<Handle> handle = entry->meeting.step(outcome);
    if (!handle) {
      const auto next = end(entry, ended);
      if (!next) break;
      entry = *next;
      outcome = nullptr;
      may_block = false;
    } else if (!poll(*handle, may_block, outcome)) {
      {
        const std::lock_guard lock(mutex_);
        entry->awaited = *handle;
        ++changes_;
      }
      changed_.notify_all();
      handle->then([self = shared_from_this(), entry](const std::exception_ptr& error) {
        self->advance(entry, error, false);
      });
      break;
    }
  }
  // Last, so that they hold up no call.
  for (const std::shared_ptr<Task>& task : ended) {
    for (const Callback& callback : std::exchange(task->callbacks, {})) {
      tell(callback, task->error);
    }
  }
}

std::optional<Member::Entries::iterator> Member::end(Entries::iterator entry, Endings& ended) {
  const std::shared_ptr<Task> task = entry->task;
  std::unique_lock lock(mutex_);
  if (!task->error) task->error = entry->meeting.error();
  const bool is_last = --task->unfinished == 0;
  if (is_last && task->is_async) {
    lock.unlock();
    // Even after an error, since a kernel may be using the buffers.
    try {
      task->end = site_.pools->record(side_stream_);
    } catch (const Error& error) {
      task->error = site_.fail(error);
    }
    lock.lock();
  }
  task->ended = is_last;
  if (is_last && !task->callbacks.empty()) ended.push_back(task);
  const bool is_collective = entry->meeting.is_collective();
  Entries finished;
  finished.splice(finished.end(), is_collective ? collectives_ : transfers_, entry);
  ++changes_;
  changed_.notify_all();
  if (!is_collective || collectives_.empty()) return std::nullopt;
  return collectives_.begin();
}

bool Member::has_ended(const Task& task) {
  site();
  const std::lock_guard lock(mutex_);
  return task.ended;
}

bool Member::wait(const Task& task, Clock::time_point deadline) {
  if (has_ended(task)) return true;
  if (Clock::now() < deadline) check_may_block();
  return wait_until([&] { return task.ended; }, &task, deadline);
}

// Drives what holds the task up, rather than leave that to the engine's helper.
bool Member::wait_until(const std::function<bool()>& condition, const Task* task,
                        Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  while (!condition()) {
    const auto own = std::find_if(transfers_.begin(), transfers_.end(),
                                  [&](const Entry& each) { return each.task.get() == task; });
    const Handle awaited = own != transfers_.end() ? own->awaited
                           : !collectives_.empty() ? collectives_.front().awaited
                                                   : Handle();
    const std::uint64_t seen = changes_;
    lock.unlock();
    try {
      awaited.wait_for(deadline - Clock::now());
    } catch (const std::exception&) {
      // Its meeting is told of that.
    }
    lock.lock();
    if (!changed_.wait_until(lock, deadline, [&] { return changes_ != seen; })) return false;
  }
  return true;
}

void Member::join(const Task& task, Stream stream) {
  wait(task);
  if (task.end) site_.device.wait(stream, task.end.get());
  if (task.error) std::rethrow_exception(task.error);
}

void Member::call_at_end(Task& task, const Callback& callback) {
  site();
  std::unique_lock lock(mutex_);
  if (!task.ended) return task.callbacks.push_back(callback);
  lock.unlock();
  callback(task.error);
}

void Member::checked(const std::function<void()>& wait) {
  site();
  try {
    wait();
  } catch (const Error& error) {
    fail_on_device(error);
  }
  if (const std::exception_ptr error = site_.error()) std::rethrow_exception(error);
}

void Member::fail_on_device(const Error& error) {
  std::rethrow_exception(
      site_.fail({error.code(), fmt::format("\"{}\": {} failed: {}", site_.carrier.name(),
                                            site_.board.name_of(site_.rank), error.what())}));
}

void Member::abort(const char* how) {
  site().fail({ErrorCode::aborted, fmt::format("\"{}\": {} aborted {}.", site_.carrier.name(),
                                               site_.board.name_of(site_.rank), how)});
}

void Member::watch() {
  pthread_setname_np(pthread_self(), "shoal-watchdog");
  // The program's signals are not for us.
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  std::unique_lock lock(mutex_);
  while (!closing_.wait_for(lock, inspection_period, [&] { return closed_; })) {
    lock.unlock();
    try {
      if (site_.board.inspect()) site_.error();
    } catch (const std::exception& error) {
      warn(error.what());
    }
    lock.lock();
  }
}

void Member::close() {
  const auto is_idle = [&] { return collectives_.empty() && transfers_.empty(); };
  std::unique_lock lock(mutex_);
  const bool was_idle = is_idle();
  lock.unlock();
  if (!was_idle) abort("its calls, by destroying its communicator and all its work");
  wait_until(is_idle, nullptr, Clock::time_point::max());
  // Streams may still use our flags, and need the watchdog.
  site_.device.drain();
  lock.lock();
  closed_ = true;
  lock.unlock();
  closing_.notify_all();
  if (watchdog_.joinable()) watchdog_.join();
  if (side_stream_ != nullptr) site_.device.destroy(side_stream_);
  site_.close();
}

}  // namespace shoal::detail::gpu
