#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "accelerator.hpp"
#include "buffers.hpp"
#include "interrupts.hpp"
#include "sequencer.hpp"

namespace shoal::pytorch {

using Future = c10::ivalue::Future;
class Job;
using Jobs = std::vector<std::shared_ptr<Job>>;

// What is left to do, and to release, when a request's calls have ended.
struct Remainder {
  explicit Remainder(const char* call) : buffers(call) {}
  void finish() const;

  Buffers buffers;
  c10::SmallVector<at::Tensor, 1> overwritten;  // Autograd is told of these.
  std::function<void()> last_step;
  std::function<void()> end_profile;  // Also after a failure.
};

// A request's own timeout, shorter than its group's. The communicator gets it only once the request
// is overdue, since it would also hit the other calls in flight.
struct Hurry {
  std::chrono::milliseconds own;
  std::chrono::milliseconds usual;
};

// A request in flight. The first thread to see its calls end settles it: that one delivers the
// results, completes the future and releases the tensors. Its errors are PyTorch's already.
// A call on device memory has ended once it is in the GPU's hands, as with NCCL.
class Job : public std::enable_shared_from_this<Job> {
 public:
  Job(Remainder remainder, sequencer::Sequence sequence, const Carrier& carrier,
      const std::optional<Streams>& streams, std::optional<Hurry> hurry);
  // One job that ends with the last of `parts`, and needs no start.
  explicit Job(Jobs parts);

  // It settles after `earlier`, whose calls must end no later than its own.
  void start(std::span<const Call> calls, Jobs earlier);
  // Before other threads see the job: its start will come later. A wait for a transfer's start
  // lasts at most `timeout`.
  void enqueue(std::chrono::milliseconds timeout);
  // That start, or else its `error`. Never throws. If it `repacks`, the inputs are read again.
  void start_queued(std::span<const Call> calls, Jobs earlier, std::exception_ptr error,
                    bool repacks);

  // Whether the job has settled by `deadline`, well or not.
  bool wait_until(Clock::time_point deadline);
  void wait() { wait_until(Clock::time_point::max()); }
  // Runs `callback` once its calls have ended, perhaps on Shoal's thread. It may not block.
  void when_ended(const std::function<void()>& callback);
  // Makes sure that it settles even if nobody waits.
  void watch();
  // Completes `future` with `results` when it settles. At most once.
  void promise(c10::intrusive_ptr<Future> future, std::vector<at::Tensor> results);
  // Fails the communicator, unless the job has settled.
  void abort();

  const sequencer::Sequence& sequence() const { return sequence_; }
  // Nothing once it has settled.
  std::optional<Carrier> carrier();
  bool is_joining() const { return is_joining_; }
  const Jobs& parts() const { return parts_; }
  bool is_settled() const { return is_settled_; }
  std::exception_ptr error() const { return is_settled_ ? error_ : nullptr; }
  int source() const { return source_; }
  // The stream that delivers results to a device.
  const std::optional<c10::Stream>& stream() const { return stream_; }
  // Null on the CPU, and unless the job has settled well.
  const Arrival* arrival() const { return is_settled_ && arrival_ ? &*arrival_ : nullptr; }

 private:
  // One call, on the host or else on a GPU.
  struct Pending {
    // Whether the call has ended by `deadline`. Keeps the first error in `failure`.
    bool ends_by(Clock::time_point deadline, std::exception_ptr& failure) const;

    Handle handle;
    std::optional<cuda::Work> work{};
    cuda::Stream follower = nullptr;
  };
  struct Flight {
    std::optional<Carrier> carrier;
    c10::SmallVector<Pending, 1> calls;
    Jobs earlier{};  // They settle first.
  };
  struct Queued {
    std::chrono::milliseconds timeout;
    Event has_started;
    std::exception_ptr error;
    std::vector<std::function<void()>> callbacks;  // Under the job's lock, until it has started.
  };
  Flight flight();
  bool starts_by(Clock::time_point deadline);
  void become_overdue();
  void settle(const std::exception_ptr& failure);

  const sequencer::Sequence sequence_{};
  const bool is_joining_ = false;
  const Jobs parts_{};
  bool is_barrier_ = false;
  std::unique_ptr<Queued> queued_;
  std::optional<Streams> streams_;
  std::optional<c10::Stream> stream_;
  Hurry hurry_{};
  Clock::time_point expiry_ = Clock::time_point::max();
  int source_ = any_source;
  std::atomic<bool> is_watched_ = false;
  std::atomic<bool> is_settled_ = false;

  // Nothing that may take the GIL runs under it.
  std::mutex mutex_;
  Flight flight_;
  bool is_overdue_ = false;
  std::optional<Remainder> remainder_;
  c10::intrusive_ptr<Future> future_;
  std::vector<at::Tensor> results_;
  std::optional<Arrival> arrival_;
  std::exception_ptr error_;
};

// Whoever uses the future then follows `stream`, if the results are on a device.
void complete(Future& future, std::vector<at::Tensor> results, const std::exception_ptr& error,
              const std::optional<c10::Stream>& stream);
// A function that runs `callback` when any threads have called it `count` times.
std::function<void()> after_calls(std::size_t count, std::function<void()> callback);
// Now plus `limit`, or never if that is out of the clock's reach.
Clock::time_point deadline_in(std::chrono::milliseconds limit);

}  // namespace shoal::pytorch
