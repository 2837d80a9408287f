// Shoal's implementation of c10d::Work, the handle that PyTorch gets for an operation.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "long_waits.hpp"
#include "work_state.hpp"

namespace shoal::pytorch {

// It has a `WorkState` unless the operation finished before the backend's method returned.
class WorkShoal final : public c10d::Work {
 public:
  // `title` names the operation in a profile, beside the shapes of `inputs`.
  WorkShoal(c10d::OpType type, const char* title, at::TensorList inputs, at::TensorList results);
  ~WorkShoal() override;

  std::function<void()> take_end_of_profile() { return std::move(recordFunctionEndCallback_); }
  void attach(StatePointer state);
  // For a blocking operation on a device: the results are ready after the work now in `stream`.
  void attach(c10::Stream stream);
  void set_sequence_number(std::uint64_t sequence) { sequence_ = sequence; }
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }
  void set_stopwatch(std::shared_ptr<Stopwatch> stopwatch) { stopwatch_ = std::move(stopwatch); }
  // Lets `wait` outlast the group's timeout.
  void allow_longer_waits(std::shared_ptr<LongWaits> waits) { long_waits_ = std::move(waits); }

  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override { return state_ ? state_->error() : nullptr; }
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  // Throws after `timeout`, but the operation goes on. On a device, it only makes the current
  // stream wait for the GPU's share of the work.
  bool wait(std::chrono::milliseconds timeout) override;
  void abort() override;
  c10::intrusive_ptr<Future> getFuture() override;
  // Its value is a `c10d::WorkResult`, so it completes without an error after a failure too.
  c10::intrusive_ptr<Future> getFutureResult() override;
  // In milliseconds, from the call until its data had moved.
  float getDuration() const override;
  std::uint64_t getSequencenumber() const override { return sequence_; }
  // These override in the versions of PyTorch that have them.
  // NOLINTBEGIN(modernize-use-override)
  bool hasFutureResult() const { return true; }
  std::chrono::milliseconds getTimeout() const { return timeout_; }
  // NOLINTEND(modernize-use-override)

 private:
  std::vector<at::Tensor> results() const { return {results_.begin(), results_.end()}; }
  bool ends_within(std::chrono::milliseconds limit);
  bool ends_by(Clock::time_point deadline);
  const ReadyEvent* ready_event() const;
  // Throws the error of a finished operation, or makes the current stream wait for its results.
  void use_results() const;

  const char* title_;
  c10::SmallVector<at::Tensor, 1> results_;
  StatePointer state_;
  std::optional<c10::Stream> stream_;
  std::optional<ReadyEvent> ready_event_;
  c10::intrusive_ptr<Future> future_;   // Made on demand, since a pool thread must complete it.
  c10::intrusive_ptr<Future> outcome_;  // Made with `future_`.
  std::atomic<bool> is_outcome_tracked_ = false;
  std::uint64_t sequence_ = 0;
  std::chrono::milliseconds timeout_{};
  std::shared_ptr<Stopwatch> stopwatch_;
  std::shared_ptr<LongWaits> long_waits_;
};

}  // namespace shoal::pytorch
