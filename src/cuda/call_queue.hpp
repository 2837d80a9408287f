// The implementation of `cuda::Communicator`: it takes each call through the steps of `CallState`.
// Collectives run one after another, and sends and receives independently. A blocking call steps on
// the caller's thread, and any other in the completion callbacks of the CPU engine.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "cuda/call_state.hpp"
#include "cuda/copy_poller.hpp"
#include "support/completion.hpp"

namespace shoal::detail::gpu {

// One call or one batch. It is done once its calls are enqueued on the GPU, or have failed. Its
// queue's mutex guards it while any of its calls is unfinished.
struct GpuTask {
  Completion completion;
  std::size_t unfinished = 0;
  bool is_async = false;
  SharedEvent end;  // Follows an asynchronous task's work, unless the device is broken.
};

// Any thread may use it.
class CallQueue : public std::enable_shared_from_this<CallQueue> {
 public:
  // The queue closes when the last copy of this pointer goes. Callbacks may keep the object longer.
  static std::shared_ptr<CallQueue> open(const Communicator& host,
                                         const std::shared_ptr<DeviceApi>& gpu,
                                         const cuda::Options& options);
  CallQueue(const Communicator& host, const std::shared_ptr<DeviceApi>& gpu,
            const cuda::Options& options);

  // Throws in a forked child.
  CommResources& resources();

  // Blocks until the calls are in the stream, and throws their error.
  void run(std::span<const Call> calls, Stream stream);
  // Never waits for a peer.
  std::shared_ptr<GpuTask> start(std::span<const Call> calls, Stream after);
  bool has_ended(const GpuTask& task);
  // Whether the task has ended by the deadline.
  bool wait(const GpuTask& task, Clock::time_point deadline = Clock::time_point::max());
  // Waits, and makes the stream follow an asynchronous task. Throws the task's error.
  void join(const GpuTask& task, Stream stream);
  void add_callback(GpuTask& task, const Completion::Callback& callback);

  // Once the event has passed, these throw the communicator's error, if any. Null has passed.
  bool has_passed(Event event);
  void synchronize(Event event);
  void synchronize(Stream stream);
  void abort(const char* how);

 private:
  struct QueuedCall {
    QueuedCall(CommResources& comm, const Call& call, Stream stream, const SharedEvent& start)
        : state(comm, call, stream, start) {}

    CallState state;
    std::shared_ptr<GpuTask> task;
    // `mutex_` guards these two.
    Handle awaited;
    bool is_cancellable = false;
  };
  using CallList = std::list<QueuedCall>;
  using EndedTasks = std::vector<std::shared_ptr<GpuTask>>;

  void check_process() const { CommImpl::of(comm_.control)->check_process(); }
  // Checks all the calls, so that a bad argument throws before any has started.
  CallList prepare(const std::shared_ptr<GpuTask>& task, std::span<const Call> calls, Stream stream,
                   const SharedEvent& start);
  void submit(CallList added, bool may_block);
  // Runs steps until one must wait, and then goes on to the next collective if this call has ended.
  void advance(CallList::iterator entry, std::exception_ptr outcome, bool may_block);
  // These make progress on the caller's thread, and throw only what `check_interrupt` throws.
  void drive(const Awaited& awaited);
  bool drive(const GpuTask& task, Clock::time_point deadline);
  bool has_ended(const Awaited& awaited, std::exception_ptr& outcome);
  void resume_after(const Awaited& awaited, CallList::iterator entry);
  // Removes a finished call. Returns the next collective, if the caller must start it.
  std::optional<CallList::iterator> end(CallList::iterator entry, EndedTasks& ended);
  Handle awaited_by(const GpuTask* task) const;
  void interrupt();
  void await_failed(const GpuTask* task);
  void refuse_capture(Stream stream);
  [[noreturn]] void fail_on_device(const Error& error);
  void cancel_transfers();
  void close();

  CommResources comm_;
  const ForkCheck fork_;
  std::shared_ptr<CallQueue> abandoned_;  // Points to itself if it cannot be closed, to leak it.
  // Asynchronous calls run on this stream.
  Stream side_stream_ = nullptr;
  CopyPoller copies_;
  PollingThread watchdog_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t changes_ = 0;
  CallList collectives_;  // The first is under way.
  CallList transfers_;
};

}  // namespace shoal::detail::gpu
