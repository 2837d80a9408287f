// An ACL stream on a GPU. Its `shoal::Stream` keeps the order, the errors and the events, and hands
// each piece of GPU work to a worker thread, which enqueues it on a CUDA stream. The thread is
// needed because enqueuing a call blocks until the peers have made it too.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "backend/backend.hpp"
#include "shoal/cuda.hpp"

namespace shoal::ascend {

struct GpuMemory {
  virtual ~GpuMemory() = default;
  // The GPU that has this address, or null for host memory.
  virtual const cuda::Device* owner_of(const void* address) = 0;
};

class CudaQueue final : public DeviceQueue {
 public:
  using Enqueue = std::function<void(cuda::Stream)>;
  using SharedComm = std::shared_ptr<const cuda::Communicator>;

  CudaQueue(const cuda::Device& device, int gpu, GpuMemory& memory);
  ~CudaQueue() override;

  // A call gives its communicator, which is kept until the GPU has run the call. It is aborted if
  // the call fails or is skipped, since the peers still expect that.
  void add(Enqueue enqueue, SharedComm communicator = nullptr);
  void copy(void* to, const void* from, std::size_t bytes) override;
  void fill(void* to, int value, std::size_t bytes) override;

 private:
  struct GpuWork;

  void end_batch() override { last_.reset(); }
  void stop_work() override;
  void run_worker();
  std::exception_ptr drain();

  const cuda::Device device_;
  GpuMemory& memory_;
  const cuda::Stream cuda_stream_;
  std::weak_ptr<GpuWork> last_;  // The last item of `stream`, if more work may join its batch.
  std::set<SharedComm> in_use_;  // Those of the batch so far. It belongs to the worker.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<GpuWork> current_;  // The work to enqueue. `stream` hands over one at a time.
  std::deque<std::weak_ptr<GpuWork>> unfinished_;
  bool is_stopping_ = false;
  bool is_stopped_ = false;  // The GPU has finished too, so `stream` may now skip its items.
  std::once_flag stop_once_;
  std::thread worker_;
};

}  // namespace shoal::ascend
