// Devices that are dealt out in turn to this host's GPUs, so that many may share one.
#include <algorithm>
#include <map>
#include <mutex>

#include "cuda_queue.hpp"
#include "event.hpp"

namespace shoal::ascend {
namespace {

// `cudaStreamPerThread`. Using the null stream would break a graph that another thread captures.
cuda::Stream thread_stream() { return reinterpret_cast<cuda::Stream>(2); }

class CudaGate : public Gate {
 public:
  const Mark& mark() const override { return *mark_; }
  void open(const Mark& after) override { mark_->follow(Milestone::of(after)); }
  void fail(const Error& error) override { mark_->reach(std::make_exception_ptr(error)); }

 private:
  std::shared_ptr<Milestone> mark_ = std::make_shared<Milestone>();
};

std::shared_ptr<const Call> keep(const Call& call) {
  const auto owned = std::make_shared<OwnedCall>(call);
  return {owned, &**owned};
}

class CudaLink : public Link {
 public:
  CudaLink(const Communicator& group, int gpu, GpuMemory& memory)
      : gpu_(gpu),
        memory_(memory),
        communicator_(std::make_shared<cuda::Communicator>(group, gpu)) {}

  void run(const Call& call, Queue* queue) override {
    if (call.fusion != nullptr && std::holds_alternative<MatmulArguments>(*call.fusion)) {
      throw Error(ErrorCode::unsupported, "matrix products run only with SHOAL_DEVICE=cpu.");
    }
    run(keep(call), {&call, 1}, queue);
  }
  void run(const Batch& batch, Queue* queue) override {
    run(std::make_shared<Batch>(batch), batch.calls(), queue);
  }
  std::exception_ptr error() const override { return communicator_->error(); }

  void close(Seconds limit) override {
    const Clock::time_point start = Clock::now();
    std::unique_lock lock(mutex_);
    const auto all = latest_;
    lock.unlock();
    const auto ends = [&](const auto& each) {
      return wait_in_turns(*each.second, limit - (Clock::now() - start));
    };
    try {
      if (std::all_of(all.begin(), all.end(), ends)) return;
    } catch (const Error&) {
      // The calls after it must not go on either.
    }
    communicator_->abort();
  }

 private:
  // Calls with the same key are matched by their order.
  using Key = std::pair<Collective, int>;
  static Key key_of(const Call& call) {
    const bool transfers =
        call.collective == Collective::send || call.collective == Collective::recv;
    return transfers ? Key(call.collective, call.peer) : Key();
  }

  // Now, while a refusal changes nothing. A buffer that only the root uses may be anything
  // elsewhere.
  void check_memory(const Call& call) const {
    const bool is_root = call.peer == communicator_->rank();
    const Input in = call.collective != Collective::scatter || is_root ? call.in : Input();
    const Input out = call.collective != Collective::reduce || is_root ? call.out : Output();
    for (const Input buffer : {in, out}) {
      if (buffer.count == 0 || memory_.owner_of(buffer.data) != nullptr) continue;
      throw Error(ErrorCode::invalid_argument,
                  "a buffer is host memory, but SHOAL_DEVICE=cuda needs memory from aclrtMalloc.");
    }
  }

  template <class Work>
  void run(const std::shared_ptr<Work>& work, std::span<const Call> calls, Queue* any) {
    auto* const queue = static_cast<CudaQueue*>(any);
    if (queue != nullptr && queue->gpu != gpu_) {
      throw Error(ErrorCode::invalid_argument,
                  "the stream is on another GPU than the communicator.");
    }
    for (const Call& call : calls) check_memory(call);
    // The item keeps the communicator alive.
    CudaQueue::Item item{
        [work, gpu = communicator_.get()](cuda::Stream stream) { gpu->on(stream).run(*work); },
        {},
        communicator_,
        std::make_shared<Milestone>()};
    std::unique_lock lock(mutex_);
    for (const Call& call : calls) {
      const auto earlier = std::exchange(latest_[key_of(call)], item.end);
      if (earlier && earlier != item.end) item.after.push_back(earlier);
    }
    if (queue != nullptr) return queue->add(std::move(item));
    item.end->come_after(item.after);
    lock.unlock();
    run_here(item);
  }

  void run_here(const CudaQueue::Item& item) const {
    try {
      for (const auto& earlier : item.after) wait_in_turns(*earlier, Seconds::max());
      item.work(thread_stream());
      communicator_->synchronize(thread_stream());
    } catch (const std::exception&) {
      // A bad argument changes nothing for later calls.
      item.end->reach(communicator_->error());
      throw;
    }
    item.end->reach(nullptr);
  }

  const int gpu_;
  GpuMemory& memory_;
  const std::shared_ptr<const cuda::Communicator> communicator_;
  std::mutex mutex_;
  std::map<Key, std::shared_ptr<const Milestone>> latest_;
};

// Of a thread that has set no device, whose buffers are therefore the host's.
class HostLink : public Link {
 public:
  explicit HostLink(const Communicator& group)
      : link_(cpu_backend().make_link(group, Backend::host)) {}

  void run(const Call& call, Queue* queue) override { link_->run(call, none(queue)); }
  void run(const Batch& batch, Queue* queue) override { link_->run(batch, none(queue)); }
  std::exception_ptr error() const override { return link_->error(); }
  void close(Seconds limit) override { link_->close(limit); }

 private:
  static Queue* none(Queue* queue) {
    if (queue == nullptr) return nullptr;
    throw Error(ErrorCode::invalid_argument,
                "the communicator is on no GPU. Call aclrtSetDevice before making it.");
  }

  const std::unique_ptr<Link> link_;
};

class CudaBackend : public Backend, public GpuMemory {
 public:
  CudaBackend() {
    // It says what is missing.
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
    const Allocation freed = by_end_.extract(by_end_.upper_bound(memory)).mapped();
    lock.unlock();
    freed.owner->deallocate(memory);
  }
  Capacity capacity(int device) override {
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

  std::shared_ptr<Queue> make_queue(int device) override {
    return std::make_shared<CudaQueue>(gpu(device % count_), device % count_, *this);
  }
  std::unique_ptr<Gate> make_gate() override { return std::make_unique<CudaGate>(); }
  std::unique_ptr<Link> make_link(const Communicator& group, int device) override {
    if (device == host) return std::make_unique<HostLink>(group);
    return std::make_unique<CudaLink>(group, device % count_, *this);
  }

 private:
  struct Allocation {
    const void* begin;
    const cuda::Device* owner;
  };

  // Opened at first use, since a context costs memory on its GPU.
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
  std::map<const void*, Allocation> by_end_;
};

}  // namespace

Backend& cuda_backend() {
  static Backend& backend = *new CudaBackend;
  return backend;
}

}  // namespace shoal::ascend
