#include "cuda/call_queue.hpp"

#include <algorithm>
#include <utility>

#include "base/fail.hpp"
#include "base/interrupt.hpp"
#include "engine/progress/callbacks.hpp"
#include "support/thread.hpp"

namespace shoal::detail::gpu {
namespace {

constexpr std::chrono::milliseconds watchdog_period(25);
constexpr std::chrono::milliseconds interrupt_period(25);

// `cudaStreamPerThread`, which is another stream on every thread.
bool is_per_thread(Stream stream) { return reinterpret_cast<std::uintptr_t>(stream) == 2; }

// Whether the call has ended. `outcome` gets its error.
bool test_call(const Handle& handle, std::exception_ptr& outcome) {
  outcome = nullptr;
  try {
    return handle.test();
  } catch (const std::exception&) {
    outcome = std::current_exception();
    return true;
  }
}

// Throws what `check_interrupt` throws, but not the call's own error.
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

std::shared_ptr<CallQueue> CallQueue::open(const Communicator& host,
                                           const std::shared_ptr<DeviceApi>& gpu,
                                           const cuda::Options& options) {
  const auto queue = std::make_shared<CallQueue>(host, gpu, options);
  std::shared_ptr<CallQueue> handle(queue.get(), [held = queue](CallQueue* /*queue*/) mutable {
    if (held->fork_.forked() || InLibrary::is_exiting()) {
      // A forked child has no threads or device, and an `exit` inside a call still holds locks.
      held->abandoned_ = held;
    } else if (this_thread_state.in_callback) {
      // Closing blocks, perhaps on the very call whose callback this is.
      try {
        start_thread("shoal-close", [held] { held->close(); }).detach();
      } catch (const std::exception& error) {
        warn("a CUDA communicator stays open: ", error.what());
        held->abandoned_ = held;
      }
    } else {
      held->close();
    }
    held = nullptr;
  });
  queue->side_stream_ = gpu->make_stream();
  if (!queue->comm_.sync.within_process()) queue->watchdog_.wake();
  return handle;
}

CallQueue::CallQueue(const Communicator& host, const std::shared_ptr<DeviceApi>& gpu,
                     const cuda::Options& options)
    : comm_(host, gpu, options), copies_(comm_), watchdog_("shoal-watchdog", [this] {
        if (comm_.sync.check_peers()) comm_.error();
        return watchdog_period;
      }) {}

CommResources& CallQueue::resources() {
  check_process();
  return comm_;
}

void CallQueue::refuse_capture(Stream stream) {
  DeviceApi& device = resources().device;
  try {
    if (!device.is_capturing(stream)) return;
  } catch (const Error& error) {
    // If the device works, the stream was a bad argument, which fails only this call.
    if (device.is_broken()) fail_on_device(error);
    throw;
  }
  fail(ErrorCode::unsupported,
       "the stream is being captured into a CUDA graph, but ranks must meet on the host in every "
       "call.");
}

void CallQueue::run(std::span<const Call> calls, Stream stream) {
  const InLibrary in_library;
  check_may_block();
  // Steps may run on other threads, where this handle would name another stream.
  if (is_per_thread(stream)) return join(*start(calls, stream), stream);
  refuse_capture(stream);
  const auto task = std::make_shared<GpuTask>();
  CallList added = prepare(task, calls, stream, nullptr);
  try {
    submit(std::move(added), calls.size() == 1);
    drive(*task, Clock::time_point::max());
  } catch (...) {
    interrupt();
    await_failed(task.get());
    comm_.track_stream(stream);
    throw;
  }
  comm_.track_stream(stream);
  task->completion.throw_if_failed();
}

std::shared_ptr<GpuTask> CallQueue::start(std::span<const Call> calls, Stream after) {
  refuse_capture(after);
  auto task = std::make_shared<GpuTask>();
  submit(prepare(task, calls, side_stream_, comm_.pools->record(after)), false);
  return task;
}

CallQueue::CallList CallQueue::prepare(const std::shared_ptr<GpuTask>& task,
                                       std::span<const Call> calls, Stream stream,
                                       const SharedEvent& start) {
  task->unfinished = calls.size();
  task->is_async = start != nullptr;
  if (calls.empty()) task->completion.set_done();
  CallList added;
  for (const Call& call : calls) added.emplace_back(comm_, call, stream, start).task = task;
  return added;
}

void CallQueue::submit(CallList added, bool may_block) {
  while (!added.empty()) {
    const auto entry = added.begin();
    const bool is_collective = entry->state.is_collective();
    std::unique_lock lock(mutex_);
    const bool starts = !is_collective || collectives_.empty();
    CallList& list = is_collective ? collectives_ : transfers_;
    list.splice(list.end(), added, entry);
    lock.unlock();
    if (starts) advance(entry, nullptr, may_block);
  }
}

void CallQueue::advance(CallList::iterator entry, std::exception_ptr outcome, bool may_block) {
  EndedTasks ended;
  for (;;) {
    const std::optional<Awaited> awaited = entry->state.step(outcome);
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
  // User callbacks run last, so that they delay no call.
  for (const std::shared_ptr<GpuTask>& task : ended) task->completion.notify(run_completion);
}

void CallQueue::drive(const Awaited& awaited) {
  if (!awaited.copied) return drive_call(awaited.handle, Seconds::max());
  poll_interruptibly([&] { return copies_.is_due(awaited.copied); });
}

bool CallQueue::has_ended(const Awaited& awaited, std::exception_ptr& outcome) {
  outcome = nullptr;
  return awaited.copied ? copies_.is_due(awaited.copied) : test_call(awaited.handle, outcome);
}

void CallQueue::resume_after(const Awaited& awaited, CallList::iterator entry) {
  {
    const std::lock_guard lock(mutex_);
    entry->awaited = awaited.handle;
    entry->is_cancellable = entry->state.may_be_unmatched();
    ++changes_;
  }
  changed_.notify_all();
  const auto resume = [self = shared_from_this(), entry](const std::exception_ptr& error) {
    self->advance(entry, error, false);
  };
  awaited.copied ? copies_.add(awaited.copied, resume) : awaited.handle.then(resume);
}

std::optional<CallQueue::CallList::iterator> CallQueue::end(CallList::iterator entry,
                                                            EndedTasks& ended) {
  const std::shared_ptr<GpuTask> task = entry->task;
  Completion& completion = task->completion;
  std::unique_lock lock(mutex_);
  if (!completion.error()) completion.set_error(entry->state.error());
  const bool is_last = --task->unfinished == 0;
  if (is_last && task->is_async) {
    lock.unlock();
    // Recorded even after an error, since a kernel may be using the buffers.
    try {
      task->end = comm_.pools->record(side_stream_);
    } catch (const Error& error) {
      completion.set_error(comm_.fail(error));
    }
    lock.lock();
  }
  if (is_last) completion.set_done();
  if (is_last && completion.has_callback()) ended.push_back(task);
  const bool is_collective = entry->state.is_collective();
  CallList finished;
  finished.splice(finished.end(), is_collective ? collectives_ : transfers_, entry);
  ++changes_;
  changed_.notify_all();
  if (!is_collective || collectives_.empty()) return std::nullopt;
  return collectives_.begin();
}

bool CallQueue::has_ended(const GpuTask& task) {
  check_process();
  return task.completion.done();
}

bool CallQueue::wait(const GpuTask& task, Clock::time_point deadline) {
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

// The engine call that holds up the task, or any task if it is null. The caller holds `mutex_`.
Handle CallQueue::awaited_by(const GpuTask* task) const {
  const auto own = std::ranges::find_if(transfers_, [&](const QueuedCall& each) {
    return task == nullptr || each.task.get() == task;
  });
  return own != transfers_.end() ? own->awaited
         : !collectives_.empty() ? collectives_.front().awaited
                                 : Handle();
}

// Progresses the engine here, which is sooner than the progress thread would.
bool CallQueue::drive(const GpuTask& task, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  while (!task.completion.done()) {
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

// Waits for the task to end, or for all calls if it is null. After an abort this needs no peer.
void CallQueue::await_failed(const GpuTask* task) {
  const NoCancellation no_cancellation;
  const auto is_over = [&] {
    return task != nullptr ? task->completion.done() : collectives_.empty() && transfers_.empty();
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

void CallQueue::join(const GpuTask& task, Stream stream) {
  wait(task);
  if (task.end) comm_.device.wait(stream, task.end.get());
  task.completion.throw_if_failed();
}

void CallQueue::add_callback(GpuTask& task, const Completion::Callback& callback) {
  check_process();
  // Under the mutex, so that `end` sees the callback, or else this sees that the task is done.
  std::unique_lock lock(mutex_);
  if (task.completion.add_callback(callback)) return;
  lock.unlock();
  run_completion(callback, task.completion.error());
}

// An error is thrown only after the event, since until then a kernel may be using the buffers.
bool CallQueue::has_passed(Event event) {
  DeviceApi& device = resources().device;
  try {
    if (event != nullptr && !device.has_passed(event)) return false;
  } catch (const Error& error) {
    fail_on_device(error);
  }
  if (const std::exception_ptr error = comm_.error()) std::rethrow_exception(error);
  return true;
}

void CallQueue::synchronize(Event event) {
  DeviceApi& device = resources().device;
  try {
    if (event != nullptr) poll_interruptibly([&] { return is_over(device, event); });
  } catch (...) {
    interrupt();
    throw;
  }
  has_passed(event);
}

void CallQueue::synchronize(Stream stream) {
  DevicePools& pools = *resources().pools;
  SharedEvent end;
  try {
    end = pools.record(stream);
  } catch (const Error& error) {
    fail_on_device(error);
  }
  synchronize(end.get());
}

void CallQueue::fail_on_device(const Error& error) {
  std::rethrow_exception(
      comm_.fail({error.code(), fmt::format("\"{}\": {} failed: {}", comm_.control.name(),
                                            comm_.sync.name_of(comm_.rank), error.what())}));
}

// Interrupting the group also tells the peers that wait for this rank in other groups.
void CallQueue::interrupt() {
  abort("the communicator, because it was interrupted");
  comm_.control.interrupt();
}

void CallQueue::abort(const char* how) {
  resources().fail({ErrorCode::aborted, fmt::format("\"{}\": {} aborted {}.", comm_.control.name(),
                                                    comm_.sync.name_of(comm_.rank), how)});
}

// Cancels the unmatched sends and receives. Matched ones are nearly done, and get a moment to end.
void CallQueue::cancel_transfers() {
  poll_for(Seconds(0.25), [&] {
    std::vector<Handle> awaited;
    std::unique_lock lock(mutex_);
    awaited.reserve(transfers_.size());
    for (const QueuedCall& each : transfers_) {
      if (each.is_cancellable) awaited.push_back(each.awaited);
    }
    const bool is_over = transfers_.empty();
    lock.unlock();
    for (const Handle& each : awaited) each.cancel();
    return is_over;
  });
}

void CallQueue::close() {
  cancel_transfers();
  std::unique_lock lock(mutex_);
  const bool is_idle = collectives_.empty() && transfers_.empty();
  lock.unlock();
  if (!is_idle) abort("its calls, by destroying its communicator and all its work");
  await_failed(nullptr);
  copies_.stop();
  // Streams may still use our flags, and need the watchdog.
  if (side_stream_ != nullptr) comm_.track_stream(side_stream_);
  comm_.await_streams();
  watchdog_.stop();
  if (side_stream_ != nullptr) comm_.device.destroy(side_stream_);
  comm_.close();
}

}  // namespace shoal::detail::gpu
