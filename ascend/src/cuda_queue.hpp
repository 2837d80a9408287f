// An ACL stream on a GPU: a CUDA stream, and a thread that feeds it. A CUDA stream alone will not
// do, since ranks meet on the host before each call, and since it cannot wait for a record to come.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "backend.hpp"
#include "shoal/cuda.hpp"

namespace shoal::ascend {

class Milestone;
using Milestones = std::vector<std::shared_ptr<const Milestone>>;

// Made with make_shared. It gets one call of `reach` or `follow`.
class Milestone final : public Mark, public std::enable_shared_from_this<Milestone> {
 public:
  static std::shared_ptr<const Milestone> of(const Mark& mark) {
    return static_cast<const Milestone&>(mark).shared_from_this();
  }

  bool wait_for(Seconds limit) const override;
  Seconds since(const Mark& earlier) const override;

  void reach(const std::exception_ptr& error);
  // Fails instead, if `other` cannot be reached before this one.
  void follow(std::shared_ptr<const Milestone> other);
  // Notes what it waits for. A queue does that for its own.
  void come_after(const Milestones& earlier);

 private:
  friend class CudaQueue;
  struct Outcome {
    std::exception_ptr error;
    Clock::time_point time;
  };
  // Under the lock that all milestones and queues share.
  const std::optional<Outcome>& outcome() const { return leader_ ? leader_->outcome() : outcome_; }
  bool waits_for(const Milestone& other) const;

  std::optional<Outcome> outcome_;
  std::shared_ptr<const Milestone> leader_;
  std::vector<std::weak_ptr<const Milestone>> earlier_;  // What it waits for, other than a leader.
};

// Knows which GPU has an address.
struct GpuMemory {
  virtual ~GpuMemory() = default;
  // Null for the host's memory.
  virtual const cuda::Device* owner_of(const void* address) = 0;
};

class CudaQueue final : public Queue {
 public:
  struct Item {
    std::function<void(cuda::Stream)> work{};
    Milestones after{};
    // Aborted if the work is skipped, since its peers expect it.
    std::shared_ptr<const cuda::Communicator> communicator{};
    // Reached when the work is in the GPU's hands, or if there is none, when the GPU is done.
    std::shared_ptr<Milestone> end{};
  };

  CudaQueue(const cuda::Device& device, int gpu, GpuMemory& memory);
  // The work goes on.
  ~CudaQueue() override;

  void add(Item item);
  void copy(void* to, const void* from, std::size_t bytes) override;
  void fill(void* to, int value, std::size_t bytes) override;
  void saturate(Output floats) override;
  std::shared_ptr<const Mark> record(bool timed) override;
  void wait(const Mark& mark) override { add({.after = {Milestone::of(mark)}}); }
  bool wait_for(Seconds limit) override { return record(false)->wait_for(limit); }
  void abort() override;

  const int gpu;

 private:
  struct Feeder;

  GpuMemory& memory_;
  std::shared_ptr<Feeder> feeder_;
  std::thread thread_;
};

}  // namespace shoal::ascend
