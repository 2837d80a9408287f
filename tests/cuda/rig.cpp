#include "cuda/rig.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>

namespace shoal::test {
namespace {

using detail::gpu::MemoryKind;

constexpr std::size_t arena_bytes = 32 * mib;
// A trial has this many guard bytes on each side of a buffer.
constexpr std::size_t guard_bytes = 64;

struct Collector {
  void run(const Call& call) const { calls.push_back(call); }
  void run(const Batch& batch) const { calls.assign(batch.calls().begin(), batch.calls().end()); }

  std::vector<Call>& calls;
};

// A buffer with its guards, and where its copy is.
struct Mirror {
  std::byte* begin;
  std::byte* end;
  std::byte* copy = nullptr;
};

std::vector<Mirror> buffers_of(const std::vector<Call>& calls) {
  std::vector<Mirror> mirrors;
  for (const Call& call : calls) {
    for (const Input buffer : {call.in, Input(call.out)}) {
      if (buffer.data == nullptr) continue;
      auto* data = static_cast<std::byte*>(const_cast<void*>(buffer.data));
      const Mirror next{data - guard_bytes,
                        data + buffer.count * size_of(buffer.type) + guard_bytes};
      if (mirrors.empty() || next.begin >= mirrors[0].end || next.end <= mirrors[0].begin) {
        mirrors.push_back(next);
      } else {
        mirrors[0] = {std::min(mirrors[0].begin, next.begin), std::max(mirrors[0].end, next.end)};
      }
    }
  }
  return mirrors;
}

void* on_device(const std::vector<Mirror>& mirrors, const void* data) {
  const auto* at = static_cast<const std::byte*>(data);
  for (const Mirror& mirror : mirrors) {
    if (at >= mirror.begin && at < mirror.end) return mirror.copy + (at - mirror.begin);
  }
  return nullptr;
}

}  // namespace

bool has_gpu() {
  static const bool answer = [] {
    const auto count = make_shared_across_fork<int>();
    isolated([&] { *count = cuda::device_count(); });
    return *count > 0;
  }();
  return answer;
}

void* driver_function(const char* name) {
  void* function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (function == nullptr) throw std::runtime_error(std::string("the driver has no ") + name);
  return function;
}

bool is_stand_in_driver() {
  return dlsym(dlopen("libcuda.so.1", RTLD_NOW), "stand_in_undefined_frees") != nullptr;
}

void make_context_current() {
  void* context = nullptr;
  EXPECT_EQ(call_driver("cuDevicePrimaryCtxRetain", &context, 0), 0);
  EXPECT_EQ(call_driver("cuCtxSetCurrent", context), 0);
}

Rig::Rig(const Communicator& world, std::shared_ptr<DeviceApi> device, const cuda::Options& options)
    : world(world),
      rank(world.rank()),
      size(world.size()),
      device(std::move(device)),
      memory(this->device),
      gpu(world, this->device, options),
      stream(this->device->make_stream()) {}

Rig::~Rig() {
  drain();
  while (!allocations_.empty()) free(allocations_.begin()->first);
  device->destroy(stream);
  // A process that was killed keeps its mappings for a moment.
  if (stand_in() != nullptr && !gpu.error()) {
    EXPECT_EQ(stand_in()->undefined_frees, 0);
  }
}

void Rig::drain() const {
  if (stand_in() != nullptr) return stand_in()->drain();
  make_context_current();
  call_driver("cuCtxSynchronize");
}

std::byte* Rig::allocate(std::size_t bytes, Allocator allocator) {
  std::byte* made = nullptr;
  if (allocator == Allocator::shoal) {
    made = static_cast<std::byte*>(memory.allocate(bytes));
  } else if (allocator == Allocator::driver) {
    made = device->allocate(bytes, MemoryKind::device);
  } else if (stand_in() != nullptr) {
    made = stand_in()->allocate_unshareable(bytes);
  } else if (call_driver("cuMemAllocAsync", &made, bytes, stream) != 0) {
    throw std::runtime_error("cuMemAllocAsync failed");
  }
  allocations_[made] = allocator;
  return made;
}

Output Rig::floats(std::size_t count, float value, Allocator allocator) {
  std::byte* data = allocate(count * sizeof(float), allocator);
  copy(std::vector<float>(count, value).data(), data, count * sizeof(float));
  return {data, count, DataType::float32};
}

void Rig::free(void* buffer) {
  const auto freed = allocations_.extract(static_cast<std::byte*>(buffer));
  freed.mapped() == Allocator::shoal ? memory.deallocate(buffer)
                                     : device->free(freed.key(), MemoryKind::device);
}

void Rig::copy(const void* from, void* to, std::size_t bytes) const {
  device->copy(stream, static_cast<const std::byte*>(from), static_cast<std::byte*>(to), bytes);
  device->synchronize(stream);
}

testing::AssertionResult Rig::holds(Output floats, float value) const {
  std::vector<float> values(floats.count);
  copy(floats.data, values.data(), floats.count * sizeof(float));
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i] == value) continue;
    return testing::AssertionFailure()
           << "on rank " << rank << ", element " << i << " is " << values[i] << ", not " << value;
  }
  return testing::AssertionSuccess();
}

void Rig::run(const Case& what) {
  if (arenas_[0] == nullptr) {
    arenas_ = {allocate(arena_bytes), allocate(arena_bytes, Allocator::pool),
               allocate(arena_bytes, Allocator::driver)};
  }
  const Trial trial(what, world);
  std::vector<Call> calls;
  trial.start(Collector{calls});
  std::vector<Mirror> mirrors = buffers_of(calls);
  for (std::size_t i = 0; i < mirrors.size(); ++i) {
    Mirror& mirror = mirrors[i];
    const std::uint64_t arena = mix(what.seed, rank, i + 500) % 8;
    mirror.copy = arenas_[arena < arenas_.size() ? arena : 0] + i * arena_bytes / 2 +
                  reinterpret_cast<std::uintptr_t>(mirror.begin) % 64;
    device->copy(stream, mirror.begin, mirror.copy, mirror.end - mirror.begin);
  }
  Batch batch;
  for (Call& call : calls) {
    call.in.data = on_device(mirrors, call.in.data);
    call.out.data = on_device(mirrors, call.out.data);
    if (call.collective == Collective::send) batch.send(call.in, call.peer, call.tag);
    if (call.collective == Collective::recv) batch.recv(call.out, call.peer, call.tag);
  }
  const auto start = [&](const auto& runner) {
    return batch.calls().empty() ? runner.run(calls[0]) : runner.run(batch);
  };
  if (mix(what.seed, rank, 400) % 4 == 0) {
    start(gpu.after(stream)).wait(stream);
  } else {
    start(gpu.on(stream));
  }
  for (const Mirror& mirror : mirrors) {
    device->copy(stream, mirror.copy, mirror.begin, mirror.end - mirror.begin);
  }
  gpu.synchronize(stream);
  trial.check();
}

void Rig::sweep(std::initializer_list<std::size_t> counts, Floats floats) {
  std::uint64_t seed = size;
  for (const std::size_t count : counts) {
    for (const Collective collective : every_collective) {
      for (int variant = 0; variant < 4; ++variant) {
        Case what = random_case(seed = mix(seed), size);
        what.collective = collective;
        what.count = count;
        what.in_place = variant % 2 == 1;
        what.unaligned = variant >= 2;
        what.memory = Memory::heap;
        what.floats = floats;
        run(what);
      }
    }
  }
}

StreamBlocker::StreamBlocker(const Rig& rig)
    : rig_(rig),
      page_(map_across_fork(getpagesize())),
      word_(new (page_.get()) std::atomic<std::uint32_t>(0)),
      address_(rig.device->pin(static_cast<std::byte*>(page_.get()), getpagesize())) {}

StreamBlocker::~StreamBlocker() {
  release();
  rig_.drain();
  rig_.device->unpin(static_cast<std::byte*>(page_.get()));
}

void StreamBlocker::block() {
  const detail::gpu::Flag flag{address_, ++epoch_};
  rig_.device->signal(rig_.stream, {&flag, 1}, {});
}

void OnDevice::SetUp() {
  if (is_real() && !has_gpu()) GTEST_SKIP() << "there is no GPU, or the build has no CUDA";
}

std::shared_ptr<DeviceApi> OnDevice::open() {
  if (is_real()) return DeviceApi::of(cuda::Device(0));
  return HostDevice::make({});
}

void OnDevice::in_driver_process(const std::function<void()>& body) {
  is_real() ? isolated(body) : body();
}

void OnDevice::on(Ranks kind, int size, const std::function<void(Rig&)>& body,
                  const Options& options) {
  const auto run = [&](const Communicator& world, const std::shared_ptr<DeviceApi>& device) {
    Rig rig(world, device);
    body(rig);
  };
  if (kind == Ranks::processes) {
    // Open the device first, so that its slow start counts against no timeout.
    return Job(size,
               [&](const Job::Self& self) {
                 const std::shared_ptr<DeviceApi> device = open();
                 run(self.join(options), device);
               })
        .finish();
  }
  in_driver_process([&] {
    const std::shared_ptr<DeviceApi> device = open();
    on_threads(
        size, [&](const Communicator& world) { run(world, device); }, options);
  });
}

void OnDevice::on_both(int size, const std::function<void(Rig&)>& body, const Options& options) {
  on(Ranks::threads, size, body, options);
  on(Ranks::processes, size, body, options);
}

void OnDevice::across_hosts(int size, const std::function<void(Rig&)>& body) {
  Job(size, [&](const Job::Self& self) {
    setenv("SHOAL_TRANSPORT", "tcp", 1);
    const std::shared_ptr<DeviceApi> device = open();
    Rig rig(self.join(), device);
    body(rig);
  }).finish();
}

void PrintTo(Hardware hardware, std::ostream* stream) {
  *stream << (hardware == Hardware::gpu ? "gpu" : "host");
}

}  // namespace shoal::test
