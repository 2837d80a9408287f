#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "job.hpp"

namespace shoal::pytorch {

// PyTorch's view of a request. It has no job if the request ran to its end at once.
class Work final : public c10d::Work {
 public:
  // `title` names it in a profile, beside the shapes of `inputs`.
  Work(c10d::OpType type, const char* title, at::TensorList inputs,
       std::vector<at::Tensor> results);
  ~Work() override;

  std::function<void()> take_end_of_profile() { return std::move(recordFunctionEndCallback_); }
  void follow(std::shared_ptr<Job> job);
  // In place of a job: the results are on a device, once `stream` has done what it holds now.
  void follow(c10::Stream stream);
  void number(std::uint64_t sequence) { sequence_ = sequence; }

  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override { return job_ ? job_->error() : nullptr; }
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  // After `timeout` it throws, and the request goes on. On a device, it makes the current stream
  // wait for what is left to the GPU.
  bool wait(std::chrono::milliseconds timeout) override;
  void abort() override;
  c10::intrusive_ptr<Future> getFuture() override;
  std::uint64_t getSequencenumber() const override { return sequence_; }

 private:
  bool ends_by(Clock::time_point deadline);
  const Arrival* arrival() const;
  // Of a request that has ended.
  void join() const;

  const char* title_;
  std::vector<at::Tensor> results_;
  std::shared_ptr<Job> job_;
  std::optional<c10::Stream> stream_;
  std::optional<Arrival> arrival_;
  c10::intrusive_ptr<Future> future_;  // Made on demand, since it costs a thread's attention.
  std::uint64_t sequence_ = 0;
};

}  // namespace shoal::pytorch
