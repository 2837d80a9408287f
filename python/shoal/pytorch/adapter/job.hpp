#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "buffers.hpp"
#include "shoal/communicator.hpp"

namespace shoal::pytorch {

using Clock = std::chrono::steady_clock;
using Future = c10::ivalue::Future;
class Job;
using Jobs = std::vector<std::shared_ptr<Job>>;

// What is left to do, and to release, when a request's calls have ended.
struct Remainder {
  explicit Remainder(const char* call) : buffers(call) {}
  void finish() const;

  Buffers buffers;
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
class Job : public std::enable_shared_from_this<Job> {
 public:
  // It settles after `parts`, whose calls must end no later than its own.
  Job(Remainder remainder, Jobs parts)
      : parts_(std::move(parts)), remainder_(std::move(remainder)) {}

  void start(const Communicator& communicator, std::span<const Call> calls,
             std::optional<Hurry> hurry);
  // One job that ends with the last of `parts`.
  static std::shared_ptr<Job> joining(Jobs parts);

  // Whether the job has settled by `deadline`, well or not.
  bool wait_until(Clock::time_point deadline);
  void wait() { wait_until(Clock::time_point::max()); }
  // Makes sure that it settles even if nobody waits.
  void watch();
  // Completes `future` with `results` when it settles. At most once.
  void promise(c10::intrusive_ptr<Future> future, std::vector<at::Tensor> results);
  // Fails the communicator, unless the job has settled.
  void abort();

  bool is_settled() const { return is_settled_; }
  std::exception_ptr error() const { return is_settled_ ? error_ : nullptr; }
  int source() const { return source_; }

 private:
  struct Flight {
    std::optional<Communicator> communicator;
    c10::SmallVector<Handle, 1> handles;
  };
  Flight flight();
  void become_overdue();
  void settle(const std::exception_ptr& failure);

  const Jobs parts_;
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
  std::exception_ptr error_;
};

void complete(Future& future, std::vector<at::Tensor> results, const std::exception_ptr& error);
// Now plus `limit`, or never if that is out of the clock's reach.
Clock::time_point deadline_in(std::chrono::milliseconds limit);

}  // namespace shoal::pytorch
