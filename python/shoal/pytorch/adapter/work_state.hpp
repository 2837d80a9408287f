// The state of one asynchronous operation, shared by its Work, its future and its group.
#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "abort_hooks.hpp"
#include "accelerator.hpp"
#include "buffers.hpp"
#include "interrupts.hpp"
#include "sequencer.hpp"
#include "support/completion.hpp"
#include "trace.hpp"

namespace shoal::pytorch {

using Future = c10::ivalue::Future;
using StatePointer = std::shared_ptr<class WorkState>;
using WorkStates = std::vector<StatePointer>;

// What is left to do, and to release, when an operation's Shoal calls have ended.
struct Finalizer {
  Finalizer(const char* call, StartMode mode) : buffers(call, mode) {}
  void run() const;

  TensorBuffers buffers;
  c10::SmallVector<at::Tensor, 1> overwritten;  // Their version counters rise.
  std::function<void()> last_step;
  std::function<void()> end_profile;  // Runs after a failure too.
  OpTrace trace;
  std::shared_ptr<AbortHooks> abort_hooks;
};

// An operation's own timeout, which is shorter than its group's. It is set on the communicator only
// once the operation is overdue, since there it also applies to the other calls in flight.
struct TimeoutOverride {
  std::chrono::milliseconds limit;
  std::chrono::milliseconds group_limit;
};

// Where an operation runs, and for how long it may.
struct OpContext {
  Communicators comms;
  std::optional<StreamPair> streams{};  // Empty if the tensors are in host memory.
  std::optional<TimeoutOverride> own_timeout{};
};

// First an operation's calls "end". The first thread to see that "finishes" the operation: it
// copies the results out, completes the future and releases the tensors. As with NCCL, a call on
// device memory has ended once it is enqueued on the GPU. Errors are already of PyTorch's types.
class WorkState : public std::enable_shared_from_this<WorkState> {
 public:
  WorkState(Finalizer&& finalizer, sequencer::Sequence sequence, const OpContext& context);
  // A coalesced operation, which finishes with the last of `parts` and needs no start.
  explicit WorkState(WorkStates parts);

  // The operation finishes after `earlier`, whose calls must end no later than its own.
  void start(std::span<const Call> calls, WorkStates earlier);
  // In place of `start`, for an operation whose only call, on the host, has started already.
  void adopt(Handle call);
  // Announces that `start_queued` will follow, before other threads see this object. A wait for a
  // send or receive to start lasts at most `timeout`.
  void defer_start(std::chrono::milliseconds timeout);
  // Starts the calls, or fails with `error`. Never throws. `repacks` copies the inputs again.
  void start_queued(std::span<const Call> calls, WorkStates earlier, std::exception_ptr error,
                    bool repacks);

  // Returns whether the operation has finished by `deadline`, with or without an error.
  bool wait_until(Clock::time_point deadline);
  void wait() { wait_until(Clock::time_point::max()); }
  // The same, but a pool thread completes the future, since its callbacks may block for any time.
  void wait_leaving_callbacks();
  // `callback` may run on Shoal's progress thread, so it must not block.
  void when_ended(const std::function<void()>& callback);
  // Makes a pool thread finish the operation, in case nobody waits for it.
  void finish_in_background();
  // Completes `future` with `results` when the operation finishes. May be called only once.
  void set_future(c10::intrusive_ptr<Future> future, std::vector<at::Tensor> results);
  // Fails the communicator, unless the operation has finished.
  void abort();

  const sequencer::Sequence& sequence() const { return sequence_; }
  // Empty once the operation has finished.
  std::optional<Communicators> comms();
  // Empty unless the operation is a coalesced one.
  const WorkStates& parts() const { return parts_; }
  bool is_queued() const { return deferred_ && !deferred_->started.done(); }
  bool is_finished() const { return is_finished_; }
  std::exception_ptr error() const { return is_finished_ ? error_ : nullptr; }
  // Whether the operation has finished with a timeout.
  bool has_timed_out() const { return is_finished_ && has_timed_out_; }
  int source() const { return source_; }
  // The stream that copies the results out, if they are on a device.
  const std::optional<c10::Stream>& stream() const { return stream_; }
  // Null in host memory, and until the operation has succeeded.
  const ReadyEvent* ready_event() const {
    return is_finished_ && ready_event_ ? &*ready_event_ : nullptr;
  }

 private:
  // One call, on the host or else on a GPU.
  struct PendingCall {
    // Returns whether the call has ended by `deadline`. Keeps the first error in `failure`.
    bool ends_by(Clock::time_point deadline, std::exception_ptr& failure) const;

    Handle handle;
    std::optional<cuda::Work> work{};
    cuda::Stream waiting_stream = nullptr;
  };
  struct PendingCalls {
    std::optional<Communicators> comms;
    c10::SmallVector<PendingCall, 1> calls;
    WorkStates earlier{};  // These must finish first.
  };
  struct DeferredStart {
    std::chrono::milliseconds timeout;
    Completion started;
  };
  PendingCalls copy_pending();
  bool host_call_ends_by(Clock::time_point deadline);
  bool starts_by(Clock::time_point deadline);
  void become_overdue();
  void run_abort_hooks();
  void finish(const std::exception_ptr& failure);
  void complete_future();

  const sequencer::Sequence sequence_{};
  const WorkStates parts_{};
  bool is_barrier_ = false;
  bool is_one_host_call_ = false;  // And there is nothing else to wait for.
  std::unique_ptr<DeferredStart> deferred_;
  const std::optional<StreamPair> streams_{};
  std::optional<c10::Stream> stream_;
  const std::optional<TimeoutOverride> own_timeout_{};
  Clock::time_point overdue_at_ = Clock::time_point::max();
  int source_ = any_source;
  std::atomic<bool> finishes_in_background_ = false;
  std::atomic<bool> is_finished_ = false;

  // Guards the members below. Nothing that may take the GIL runs under it. Once the operation has
  // finished, only the thread that finished it may touch `pending_` and `finalizer_`.
  std::mutex mutex_;
  PendingCalls pending_;
  bool is_overdue_ = false;
  std::optional<Finalizer> finalizer_;
  c10::intrusive_ptr<Future> future_;
  std::vector<at::Tensor> results_;
  std::optional<ReadyEvent> ready_event_;
  std::exception_ptr error_;
  bool has_timed_out_ = false;
};

// Completes a future. If the results are on a device, its users then wait for `stream`.
void complete(Future& future, std::vector<at::Tensor> results, const std::exception_ptr& error,
              const std::optional<c10::Stream>& stream);
// Returns a thread-safe function that runs `callback` on its `count`th call.
std::function<void()> countdown_to(std::size_t count, std::function<void()> callback);
// Tells autograd that the tensors were overwritten, so that it refuses to use saved ones.
void bump_versions(at::TensorList tensors);

}  // namespace shoal::pytorch
