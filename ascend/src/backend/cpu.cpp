// The back end whose devices are this host's processors and memory.
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <mutex>
#include <thread>

#include "backend/call_sequences.hpp"
#include "shoal/memory.hpp"
#include "support/thread.hpp"

namespace shoal::ascend {
namespace {

// Copying fewer bytes takes less time than starting a thread.
constexpr std::size_t min_bytes_for_a_thread = 512 << 10;

// If no thread can be started, the work is done on this one.
void run_on_new_thread(const std::function<void()>& work) {
  try {
    start_thread("shoal-copy", work).detach();
  } catch (const Error&) {
    work();
  }
}

// Infinity has the bits of the largest finite value, plus one.
template <class Bits>
void clamp_infinities(Output floats, Bits infinity) {
  auto* const bytes = static_cast<std::byte*>(floats.data);
  for (std::size_t index = 0; index < floats.count; ++index) {
    Bits bits = 0;
    std::memcpy(&bits, bytes + index * sizeof bits, sizeof bits);
    bits -= static_cast<Bits>(bits << 1) == static_cast<Bits>(infinity << 1);
    std::memcpy(bytes + index * sizeof bits, &bits, sizeof bits);
  }
}

class CpuQueue : public DeviceQueue {
 public:
  void copy(void* to, const void* from, std::size_t bytes) override {
    add(bytes, [=] { std::memmove(to, from, bytes); });
  }
  void fill(void* to, int value, std::size_t bytes) override {
    add(bytes, [=] { std::memset(to, value, bytes); });
  }
  void saturate(Output floats) override {
    add(floats.count * size_of(floats.type), [=] {
      switch (floats.type) {
        case DataType::float16: return clamp_infinities<std::uint16_t>(floats, 0x7C00);
        case DataType::bfloat16: return clamp_infinities<std::uint16_t>(floats, 0x7F80);
        case DataType::float32: return clamp_infinities<std::uint32_t>(floats, 0x7F800000);
        default: return clamp_infinities(floats, std::uint64_t{0x7FF} << 52);
      }
    });
  }

 private:
  // A thread holds the mutex while it works, so that `stop_work` can wait for it.
  struct OffloadState {
    std::mutex mutex;
    bool aborted = false;
  };

  void stop_work() override {
    const std::lock_guard lock(offload_->mutex);
    offload_->aborted = true;
  }

  void add(std::size_t bytes, const std::function<void()>& work) {
    if (bytes < min_bytes_for_a_thread) return stream.then(work);
    const Event done = Event::pending();
    stream.then([work, done, offload = offload_] {
      run_on_new_thread([=] {
        std::unique_lock lock(offload->mutex);
        if (offload->aborted) return;
        work();
        lock.unlock();
        done.resolve({});
      });
    });
    stream.wait(done);
  }

  const std::shared_ptr<OffloadState> offload_ = std::make_shared<OffloadState>();
};

class CpuComm : public CommBackend {
 public:
  explicit CpuComm(const Communicator& group) : group_(group), order_(group.size()) {}

  void run(const Call& call, DeviceQueue* queue) override { run(call, {&call, 1}, queue); }
  void run(const Batch& batch, DeviceQueue* queue) override { run(batch, batch.calls(), queue); }
  std::exception_ptr error() const override { return group_.error(); }

  void close(Seconds limit) override {
    const Clock::time_point start = Clock::now();
    const auto left = [&] { return limit - (Clock::now() - start); };
    while (blocked_ != 0 && left().count() > 0) std::this_thread::sleep_for(Seconds(0.001));
    // Unlike a wait, `finalize` fails a collective whose peer waits for this rank in another group.
    // It returns at once if no stream has started the call yet, and would cancel open transfers.
    if (blocked_ != 0 || !order_.wait(left(), [&] { group_.finalize(); })) group_.abort();
  }

 private:
  template <class Work>
  void run(const Work& work, std::span<const Call> calls, DeviceQueue* queue) {
    if (queue == nullptr) return block_on(work, calls);
    if (queue->gpu != DeviceQueue::no_gpu) {
      throw Error(ErrorCode::invalid_argument,
                  "the communicator is on no GPU. Call aclrtSetDevice before making it.");
    }
    order_.add(calls, *queue, [&] { queue->stream.on(group_).run(work); });
  }

  template <class Work>
  void block_on(const Work& work, std::span<const Call> calls) {
    struct Blocked {
      explicit Blocked(std::atomic<int>& count) : count(count) { ++count; }
      ~Blocked() { --count; }
      std::atomic<int>& count;
    } const blocked(blocked_);
    for (const Call& call : calls) wait_with_timeouts(order_.predecessor_of(call));
    group_.run(work);
  }

  const Communicator group_;
  CallSequences order_;
  std::atomic<int> blocked_{0};  // The blocking calls under way, which `order_` does not list.
};

class CpuBackend : public DeviceBackend {
 public:
  void* allocate(std::size_t bytes, int device) override {
    if (device != host) return shoal::allocate(bytes);
    void* memory = nullptr;
    if (posix_memalign(&memory, 64, bytes) != 0) throw std::bad_alloc();
    return memory;
  }
  void deallocate(void* memory, int device) override {
    device == host ? std::free(memory) : shoal::deallocate(memory);
  }
  MemoryInfo capacity(int /*device*/) override {
    const std::size_t page = sysconf(_SC_PAGESIZE);
    MemoryInfo capacity{sysconf(_SC_AVPHYS_PAGES) * page, sysconf(_SC_PHYS_PAGES) * page};
    // MemAvailable also counts the caches that the kernel would give up.
    std::ifstream fields("/proc/meminfo");
    for (std::string word; fields >> word;) {
      std::size_t kib = 0;
      if (word == "MemAvailable:" && fields >> kib) capacity.free = kib << 10;
    }
    return capacity;
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    std::memmove(to, from, bytes);
  }
  void fill(void* to, int value, std::size_t bytes) override { std::memset(to, value, bytes); }
  bool can_saturate() const override { return true; }

  std::shared_ptr<DeviceQueue> make_queue(int /*device*/) override {
    return std::make_shared<CpuQueue>();
  }
  std::unique_ptr<CommBackend> make_comm(const Communicator& group, int /*device*/) override {
    return std::make_unique<CpuComm>(group);
  }
};

}  // namespace

DeviceBackend& cpu_backend() {
  static DeviceBackend& backend = *new CpuBackend;
  return backend;
}

}  // namespace shoal::ascend
