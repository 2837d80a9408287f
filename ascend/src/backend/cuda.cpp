// The back end that puts device n on GPU n modulo the number of GPUs, so that many may share one.
#include <map>
#include <mutex>

#include "backend/call_sequences.hpp"
#include "backend/cuda_queue.hpp"

namespace shoal::ascend {
namespace {

// `cudaStreamPerThread`. Using the null stream would break a graph that another thread captures.
cuda::Stream thread_stream() { return reinterpret_cast<cuda::Stream>(2); }

class CudaComm : public CommBackend {
 public:
  CudaComm(const Communicator& group, int gpu, GpuMemory& memory)
      : gpu_(gpu),
        memory_(memory),
        communicator_(std::make_shared<cuda::Communicator>(group, gpu)),
        order_(group.size()) {}

  void run(const Call& call, DeviceQueue* queue) override {
    if (call.fusion != nullptr && std::holds_alternative<MatmulArguments>(*call.fusion)) {
      throw Error(ErrorCode::unsupported, "matrix products run only with SHOAL_DEVICE=cpu.");
    }
    if (call.fusion != nullptr && call.collective == Collective::all_to_all_v) {
      throw Error(ErrorCode::unsupported, "the MoE operators run only with SHOAL_DEVICE=cpu.");
    }
    run({&call, 1}, queue,
        [owned = std::make_shared<OwnedCall>(call),
         gpu = communicator_.get()](cuda::Stream stream) { gpu->on(stream).run(**owned); });
  }
  void run(const Batch& batch, DeviceQueue* queue) override {
    run(batch.calls(), queue,
        [batch, gpu = communicator_.get()](cuda::Stream stream) { gpu->on(stream).run(batch); });
  }
  std::exception_ptr error() const override { return communicator_->error(); }
  void close(Seconds limit) override {
    if (!order_.wait(limit)) communicator_->abort();
  }

 private:
  // Checked when the call is made, since an error on the worker would fail the stream.
  void check_memory(Input buffer, BufferTraits traits, bool is_root) const {
    if (buffer.count == 0 || (traits.use == BufferTraits::Use::on_root && !is_root)) return;
    if (memory_.owner_of(buffer.data) != nullptr) return;
    throw Error(ErrorCode::invalid_argument,
                "a buffer is host memory, but SHOAL_DEVICE=cuda needs memory from aclrtMalloc.");
  }

  void run(std::span<const Call> calls, DeviceQueue* queue, CudaQueue::Enqueue enqueue) {
    if (queue != nullptr && queue->gpu != gpu_) {
      throw Error(ErrorCode::invalid_argument,
                  "the stream is on another GPU than the communicator.");
    }
    for (const Call& call : calls) {
      const bool is_root = call.peer == communicator_->rank();
      check_memory(call.in, traits_of(call.collective).input, is_root);
      check_memory(call.out, traits_of(call.collective).output, is_root);
    }
    if (queue == nullptr) return block_on(calls, enqueue);
    order_.add(calls, *queue,
               [&] { static_cast<CudaQueue*>(queue)->add(std::move(enqueue), communicator_); });
  }

  void block_on(std::span<const Call> calls, const CudaQueue::Enqueue& enqueue) {
    // A queue of its own holds the call's place in the order, while this thread runs it.
    const std::shared_ptr<DeviceQueue> place = cpu_backend().make_queue(DeviceBackend::host);
    const Event done = Event::pending();
    Event predecessors;
    order_.add(calls, *place, [&] {
      predecessors = place->end();
      place->wait(done);
    });
    try {
      wait_with_timeouts(predecessors);
      enqueue(thread_stream());
      communicator_->synchronize(thread_stream());
    } catch (const std::exception&) {
      // Not the exception itself, since a bad argument must not fail later calls.
      done.resolve(event_with(communicator_->error()));
      throw;
    }
    done.resolve({});
  }

  const int gpu_;
  GpuMemory& memory_;
  const CudaQueue::SharedComm communicator_;
  CallSequences order_;
};

class CudaBackend : public DeviceBackend, public GpuMemory {
 public:
  CudaBackend() {
    // Opening a GPU then throws an error that says what is missing.
    if (count_ == 0) gpu(0);
  }

  void* allocate(std::size_t bytes, int device) override {
    if (device == host) return cpu_backend().allocate(bytes, host);
    const cuda::Device& owner = gpu(device % count_);
    auto* const memory = static_cast<std::byte*>(owner.allocate(bytes));
    const std::lock_guard lock(mutex_);
    by_end_[memory + bytes] = {memory, &owner};
    return memory;
  }
  void deallocate(void* memory, int device) override {
    if (device == host) return cpu_backend().deallocate(memory, host);
    std::unique_lock lock(mutex_);
    const GpuAllocation freed = by_end_.extract(by_end_.upper_bound(memory)).mapped();
    lock.unlock();
    freed.owner->deallocate(memory);
  }
  MemoryInfo capacity(int device) override {
    const cuda::Device::Capacity found = gpu(device % count_).capacity();
    return {found.free, found.total};
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    const cuda::Device* owner = owner_of(to);
    if (owner == nullptr) owner = owner_of(from);
    if (owner == nullptr) return cpu_backend().copy(to, from, bytes);
    owner->copy(thread_stream(), from, to, bytes);
    owner->synchronize(thread_stream());
  }
  void fill(void* to, int value, std::size_t bytes) override {
    const cuda::Device* owner = owner_of(to);
    if (owner == nullptr) return cpu_backend().fill(to, value, bytes);
    owner->fill(thread_stream(), to, static_cast<std::byte>(value), bytes);
    owner->synchronize(thread_stream());
  }
  bool can_saturate() const override { return false; }

  std::shared_ptr<DeviceQueue> make_queue(int device) override {
    return std::make_shared<CudaQueue>(gpu(device % count_), device % count_, *this);
  }
  std::unique_ptr<CommBackend> make_comm(const Communicator& group, int device) override {
    // A thread that has set no device has its buffers on the host.
    if (device == host) return cpu_backend().make_comm(group, host);
    return std::make_unique<CudaComm>(group, device % count_, *this);
  }

 private:
  struct GpuAllocation {
    const void* begin;
    const cuda::Device* owner;
  };

  // A GPU is opened at first use, since a context takes memory on it.
  const cuda::Device& gpu(int number) {
    const std::lock_guard lock(mutex_);
    return gpus_.try_emplace(number, number).first->second;
  }

  const cuda::Device* owner_of(const void* address) override {
    const std::lock_guard lock(mutex_);
    const auto found = by_end_.upper_bound(address);
    return found != by_end_.end() && found->second.begin <= address ? found->second.owner : nullptr;
  }

  const int count_ = cuda::device_count();
  std::mutex mutex_;
  std::map<int, cuda::Device> gpus_;
  std::map<const void*, GpuAllocation> by_end_;
};

}  // namespace

DeviceBackend& cuda_backend() {
  static DeviceBackend& backend = *new CudaBackend;
  return backend;
}

}  // namespace shoal::ascend
