#include "cuda/member.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/fail.hpp"
#include "base/interrupt.hpp"
#include "engine/progress/callbacks.hpp"

namespace shoal::detail::gpu {
namespace {

constexpr std::chrono::milliseconds inspection_period(25);
constexpr std::chrono::milliseconds interrupt_period(25);

// `cudaStreamPerThread`, which is another stream on every thread.
bool is_per_thread(Stream stream) { return reinterpret_cast<std::uintptr_t>(stream) == 2; }

// Whether the handle has ended, and how.
bool test_call(const Handle& handle, std::exception_ptr& outcome) {
  outcome = nullptr;
  try {
    return handle.test();
  } catch (const std::exception&) {
    outcome = std::current_exception();
    return true;
  }
}

// Throws what the check for interrupts throws, but not the call's own error.
void drive_call(const Handle& handle, Seconds limit) {
  try {
    handle.wait_for(limit);
  } catch (const Error& thrown) {
    try {
      handle.test();
    } catch (const Error& own) {
      if (std::string_view(own.what()) == thrown.what()) return;
    }
    throw;
  }
}

}  // namespace

std::shared_ptr<Member> Member::open(const Communicator& host, const std::shared_ptr<Device>& gpu,
                                     const cuda::Options& options) {
  const auto member = std::make_shared<Member>(host, gpu, options);
  std::shared_ptr<Member> handle(member.get(), [held = member](Member* /*member*/) mutable {
    if (held->fork_.forked() || InLibrary::is_exiting()) {
      // A child has neither the threads nor the device, and an exit from within a call holds locks.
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
  if (!member->site_.board.within_process()) member->watchdog_.wake();
  return handle;
}

Member::Member(const Communicator& host, const std::shared_ptr<Device>& gpu,
               const cuda::Options& options)
    : site_(host, gpu, options), copies_(site_), watchdog_("shoal-watchdog", [this] {
        if (site_.board.inspect()) site_.error();
        return inspection_period;
      }) {}

Site& Member::site() {
  CommImpl::of(site_.carrier)->check_process();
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
  const InLibrary in_library;
  check_may_block();
  // Steps may run on other threads.
  if (is_per_thread(stream)) return join(*start(calls, stream), stream);
  refuse_capture(stream);
  const auto task = std::make_shared<Task>();
  Entries added = prepare(task, calls, stream, nullptr);
  try {
    submit(std::move(added), calls.size() == 1);
    drive(*task, Clock::time_point::max());
  } catch (...) {
    interrupt();
    await_failed(task.get());
    site_.note_calls(stream);
    throw;
  }
  site_.note_calls(stream);
  if (task->error) std::rethrow_exception(task->error);
}

std::shared_ptr<Task> Member::start(std::span<const Call> calls, Stream after) {
  refuse_capture(after);
  auto task = std::make_shared<Task>();
  submit(prepare(task, calls, side_stream_, site_.pools->record(after)), false);
  return task;
}

Member::Entries Member::prepare(const std::shared_ptr<Task>& task, std::span<const Call> calls,
                                Stream stream, const SharedEvent& start) {
  task->unfinished = calls.size();
  task->is_async = start != nullptr;
  task->ended = calls.empty();
  Entries added;
  for (const Call& call : calls) added.emplace_back(site_, call, stream, start).task = task;
  return added;
}

void Member::submit(Entries added, bool may_block) {
  while (!added.empty()) {
    const auto entry = added.begin();
    const bool is_collective = entry->meeting.is_collective();
    std::unique_lock lock(mutex_);
    const bool starts = !is_collective || collectives_.empty();
    Entries& list = is_collective ? collectives_ : transfers_;
    list.splice(list.end(), added, entry);
    lock.unlock();
    if (starts) advance(entry, nullptr, may_block);
  }
}

void Member::advance(Entries::iterator entry, std::exception_ptr outcome, bool may_block) {
  Endings ended;
  for (;;) {
    const std::optional<Awaited> awaited = entry->meeting.step(outcome);
    if (!awaited) {
      const auto next = end(entry, ended);
      if (!next) break;
      entry = *next;
      outcome = nullptr;
      may_block = false;
      continue;
    }
    try {
      if (may_block) drive(*awaited);
    } catch (...) {
      resume_after(*awaited, entry);
      throw;
    }
    if (has_ended(*awaited, outcome)) continue;
    resume_after(*awaited, entry);
    break;
  }
  // Last, so that they hold up no call.
  for (const std::shared_ptr<Task>& task : ended) {
    for (const Callback& callback : std::exchange(task->callbacks, {})) {
      run_completion(callback, task->error);
    }
  }
}

void Member::drive(const Awaited& awaited) {
  if (!awaited.copied) return drive_call(awaited.handle, Seconds::max());
  poll_interruptibly([&] { return copies_.is_due(awaited.copied); });
}

bool Member::has_ended(const Awaited& awaited, std::exception_ptr& outcome) {
  outcome = nullptr;
  return awaited.copied ? copies_.is_due(awaited.copied) : test_call(awaited.handle, outcome);
}

void Member::resume_after(const Awaited& awaited, Entries::iterator entry) {
  {
    const std::lock_guard lock(mutex_);
    entry->awaited = awaited.handle;
    entry->is_cancellable = entry->meeting.may_be_unmatched();
    ++changes_;
  }
  changed_.notify_all();
  const auto resume = [self = shared_from_this(), entry](const std::exception_ptr& error) {
    self->advance(entry, error, false);
  };
  awaited.copied ? copies_.add(awaited.copied, resume) : awaited.handle.then(resume);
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
  const InLibrary in_library;
  if (has_ended(task)) return true;
  if (Clock::now() < deadline) check_may_block();
  try {
    return drive(task, deadline);
  } catch (...) {
    interrupt();
    await_failed(&task);
    throw;
  }
}

// Under the mutex. For no task, what any call awaits.
Handle Member::awaited_by(const Task* task) const {
  const auto own = std::find_if(transfers_.begin(), transfers_.end(), [&](const Entry& each) {
    return task == nullptr || each.task.get() == task;
  });
  return own != transfers_.end() ? own->awaited
         : !collectives_.empty() ? collectives_.front().awaited
                                 : Handle();
}

// Drives what holds the task up, rather than leave that to the engine's helper.
bool Member::drive(const Task& task, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  while (!task.ended) {
    const Handle awaited = awaited_by(&task);
    const std::uint64_t seen = changes_;
    lock.unlock();
    drive_call(awaited, deadline - Clock::now());
    lock.lock();
    const Clock::time_point pause_end = std::min(deadline, Clock::now() + interrupt_period);
    if (changed_.wait_until(lock, pause_end, [&] { return changes_ != seen; })) continue;
    if (pause_end == deadline) return false;
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
  return true;
}

// Returns once the task has ended, or for no task, all have. After an abort that needs no peer.
void Member::await_failed(const Task* task) {
  const NoCancellation no_cancellation;
  const auto is_over = [&] {
    return task != nullptr ? task->ended : collectives_.empty() && transfers_.empty();
  };
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, std::chrono::milliseconds(1), is_over)) {
    const Handle awaited = awaited_by(task);
    lock.unlock();
    std::exception_ptr outcome;
    test_call(awaited, outcome);
    lock.lock();
  }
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
  run_completion(callback, task.error);
}

// An error is told only after the event, since until then a kernel may be using the buffers.
bool Member::has_passed(Event event) {
  Device& device = site().device;
  try {
    if (event != nullptr && !device.has_passed(event)) return false;
  } catch (const Error& error) {
    fail_on_device(error);
  }
  if (const std::exception_ptr error = site_.error()) std::rethrow_exception(error);
  return true;
}

void Member::synchronize(Event event) {
  Device& device = site().device;
  try {
    if (event != nullptr) poll_interruptibly([&] { return is_over(device, event); });
  } catch (...) {
    interrupt();
    throw;
  }
  has_passed(event);
}

void Member::synchronize(Stream stream) {
  Pools& pools = *site().pools;
  SharedEvent end;
  try {
    end = pools.record(stream);
  } catch (const Error& error) {
    fail_on_device(error);
  }
  synchronize(end.get());
}

void Member::fail_on_device(const Error& error) {
  std::rethrow_exception(
      site_.fail({error.code(), fmt::format("\"{}\": {} failed: {}", site_.carrier.name(),
                                            site_.board.name_of(site_.rank), error.what())}));
}

// So that the peers which wait for this rank in other groups hear of it too.
void Member::interrupt() {
  abort("the communicator, because it was interrupted");
  site_.carrier.interrupt();
}

void Member::abort(const char* how) {
  site().fail({ErrorCode::aborted, fmt::format("\"{}\": {} aborted {}.", site_.carrier.name(),
                                               site_.board.name_of(site_.rank), how)});
}

// Those that have been matched are a few steps from their end, and get a moment for them.
void Member::cancel_transfers() {
  poll_for(Seconds(0.25), [&] {
    std::vector<Handle> awaited;
    std::unique_lock lock(mutex_);
    awaited.reserve(transfers_.size());
    for (const Entry& each : transfers_) {
      if (each.is_cancellable) awaited.push_back(each.awaited);
    }
    const bool is_over = transfers_.empty();
    lock.unlock();
    for (const Handle& each : awaited) each.cancel();
    return is_over;
  });
}

void Member::close() {
  cancel_transfers();
  std::unique_lock lock(mutex_);
  const bool is_idle = collectives_.empty() && transfers_.empty();
  lock.unlock();
  if (!is_idle) abort("its calls, by destroying its communicator and all its work");
  await_failed(nullptr);
  copies_.stop();
  // Streams may still use our flags, and need the watchdog.
  if (side_stream_ != nullptr) site_.note_calls(side_stream_);
  site_.await_streams();
  watchdog_.stop();
  if (side_stream_ != nullptr) site_.device.destroy(side_stream_);
  site_.close();
}

}  // namespace shoal::detail::gpu
