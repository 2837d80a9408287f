// Shoal's implementation of c10d::Work, the handle that PyTorch gets for an operation.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "work_state.hpp"

namespace shoal::pytorch {

// It has a `WorkState` unless the operation was a blocking one.
class WorkShoal final : public c10d::Work {
 public:
  // `title` names the operation in a profile, beside the shapes of `inputs`.
  WorkShoal(c10d::OpType type, const char* title, at::TensorList inputs,
            std::vector<at::Tensor> results);
  ~WorkShoal() override;

  std::function<void()> take_end_of_profile() { return std::move(recordFunctionEndCallback_); }
  void attach(StatePointer state);
  // For a blocking operation on a device: the results are ready after the work now in `stream`.
  void attach(c10::Stream stream);
  void set_sequence_number(std::uint64_t sequence) { sequence_ = sequence; }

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
  std::uint64_t getSequencenumber() const override { return sequence_; }

 private:
  bool ends_by(Clock::time_point deadline);
  const ReadyEvent* ready_event() const;
  // Throws the error of a finished operation, or makes the current stream wait for its results.
  void use_results() const;

  const char* title_;
  std::vector<at::Tensor> results_;
  StatePointer state_;
  std::optional<c10::Stream> stream_;
  std::optional<ReadyEvent> ready_event_;
  c10::intrusive_ptr<Future> future_;  // Made on demand, since a pool thread must complete it.
  std::uint64_t sequence_ = 0;
};

}  // namespace shoal::pytorch
