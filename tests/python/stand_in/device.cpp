// A device for PyTorch on the stand-in driver of tests/cuda. As with CUDA, copies run behind the
// host in streams, the host cannot read its memory, and a freed block is reused at once on the
// stream that it was made for. Other operators run on the CPU, between such copies.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "../../cuda/stand_in/addresses.hpp"

extern "C" {
int cuCtxSetCurrent(void* context);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxSynchronize();
int cuMemAlloc_v2(void** memory, std::size_t bytes);
int cuMemcpyAsync(void* to, const void* from, std::size_t bytes, void* stream);
int cuLaunchHostFunc(void* stream, void (*function)(void*), void* argument);
int cuStreamCreateWithPriority(void** stream, unsigned flags, int priority);
int cuStreamWaitEvent(void* stream, void* event, unsigned flags);
int cuStreamSynchronize(void* stream);
int cuEventCreate(void** event, unsigned flags);
int cuEventDestroy_v2(void* event);
int cuEventRecord(void* event, void* stream);
int cuEventQuery(void* event);
int cuEventSynchronize(void* event);
}

namespace stand_in {

constexpr c10::DeviceType kind = c10::DeviceType::PrivateUse1;
const c10::Device only(kind, 0);
thread_local c10::StreamId current = 0;

template <class... Parameters>
int driver(int (*function)(Parameters...), std::type_identity_t<Parameters>... arguments) {
  void* context = nullptr;
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxSetCurrent(context);
  const int not_ready = 600;
  const int result = function(arguments...);
  TORCH_CHECK(result == 0 || result == not_ready, "the stand-in driver gave error ", result);
  return result;
}

void* handle(c10::StreamId stream) { return reinterpret_cast<void*>(stream); }

void enqueue(std::function<void()> work) {
  using Work = std::function<void()>;
  const auto run = [](void* held) { (*std::unique_ptr<Work>(static_cast<Work*>(held)))(); };
  driver(cuLaunchHostFunc, handle(current), run, new Work(std::move(work)));
}

class Allocator final : public c10::Allocator {
 public:
  static Allocator& get() {
    static auto& allocator = *new Allocator;
    return allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, only};
    bytes = (bytes + 511) / 512 * 512;
    const std::lock_guard lock(mutex_);
    // The one that was freed last, which is the likeliest to be still in use.
    for (auto idle = idle_.rbegin(); idle != idle_.rend(); ++idle) {
      Block& block = blocks_.at(*idle);
      std::erase_if(block.uses, [](void* event) { return driver(cuEventQuery, event) == 0; });
      if (block.bytes != bytes || block.stream != current || !block.uses.empty()) continue;
      void* memory = *idle;
      idle_.erase(std::next(idle).base());
      return {memory, memory, release, only};
    }
    void* memory = nullptr;
    driver(cuMemAlloc_v2, &memory, bytes);
    blocks_[memory] = {bytes, current, {}, {}};
    return {memory, memory, release, only};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    driver(cuMemcpyAsync, to, from, bytes, handle(current));
  }

  void record(const c10::DataPtr& memory, c10::StreamId stream) {
    const std::lock_guard lock(mutex_);
    if (memory.get_deleter() == release) blocks_.at(memory.get()).other_streams.insert(stream);
  }

 private:
  struct Block {
    std::size_t bytes;
    c10::StreamId stream;
    std::set<c10::StreamId> other_streams;
    std::vector<void*> uses;  // The ends of those streams when it was freed.
  };

  static void release(void* memory) {
    const std::lock_guard lock(get().mutex_);
    Block& block = get().blocks_.at(memory);
    for (const c10::StreamId stream : std::exchange(block.other_streams, {})) {
      if (stream == block.stream) continue;
      driver(cuEventCreate, &block.uses.emplace_back(), 0);
      driver(cuEventRecord, block.uses.back(), handle(stream));
    }
    get().idle_.push_back(memory);
  }

  std::mutex mutex_;
  std::map<void*, Block> blocks_;
  std::vector<void*> idle_;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, only, id); }

  c10::DeviceType type() const override { return kind; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return only; }
  c10::Device exchangeDevice(c10::Device) const override { return only; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void synchronizeDevice(c10::DeviceIndex) const override { driver(cuCtxSynchronize); }

  c10::Stream getStream(c10::Device) const override { return stream(current); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current, next.id()));
  }
  c10::Stream getNewStream(c10::Device, int) const override {
    void* made = nullptr;
    driver(cuStreamCreateWithPriority, &made, 0, 0);
    return stream(reinterpret_cast<c10::StreamId>(made));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool is_urgent) const override {
    static const std::array pool{getNewStream(only, 0), getNewStream(only, -1)};
    return pool.at(is_urgent ? 1 : 0);
  }
  void* getStreamNativeHandle(c10::Stream of) const override { return handle(of.id()); }
  void synchronizeStream(const c10::Stream& of) const override {
    driver(cuStreamSynchronize, handle(of.id()));
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& on) const override {
    Allocator::get().record(memory, on.id());
  }

  void record(void** event, const c10::Stream& on, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (*event == nullptr) driver(cuEventCreate, event, 0);
    driver(cuEventRecord, *event, handle(on.id()));
  }
  void block(void* event, const c10::Stream& on) const override {
    if (event != nullptr) driver(cuStreamWaitEvent, handle(on.id()), event, 0);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || driver(cuEventQuery, event) == 0;
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) driver(cuEventSynchronize, event);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    driver(cuEventDestroy_v2, event);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetDefaultCPUAllocator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    c10::DataPtr memory = Allocator::get().allocate(bytes);
    if (const std::size_t kept = std::min(bytes, storage.nbytes())) {
      Allocator::get().copy_data(memory.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
};

using Type = std::optional<c10::ScalarType>;
using Layout = std::optional<c10::Layout>;
using Device = std::optional<c10::Device>;
using Format = std::optional<c10::MemoryFormat>;
constexpr c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(c10::IntArrayRef sizes, Type type, Layout, Device, std::optional<bool>,
                 Format format) {
  return at::detail::empty_generic(sizes, &Allocator::get(), keys, c10::dtype_or_default(type),
                                   format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, Type type, Layout,
                         Device, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &Allocator::get(), keys,
                                           c10::dtype_or_default(type));
}

const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef sizes, Format) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const std::size_t bytes = tensor.nbytes() + tensor.storage_offset() * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) Hooks().resizePrivateUse1Bytes(tensor.storage(), bytes);
  return tensor;
}

// It does not keep the memory alive, just as a kernel does not.
at::Tensor on_host(const at::Tensor& tensor) {
  void* data = const_cast<void*>(shoal::test::behind(tensor.const_data_ptr()));
  at::Tensor alias = at::from_blob(data, tensor.sizes(), tensor.strides(), tensor.scalar_type());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool /*non_blocking*/) {
  if (to.numel() == 0) return to;
  if (from.is_cpu() && !to.is_cpu() && !to.is_contiguous()) {
    // As with CUDA, a kernel spreads the elements afterwards, and the host does not wait for it.
    at::Tensor dense = empty(to.sizes(), to.scalar_type(), {}, {}, {}, {});
    copy(dense, from, false);
    enqueue([] { std::this_thread::sleep_for(std::chrono::milliseconds(2)); });
    return copy(to, dense, false);
  }
  enqueue([target = on_host(to), source = on_host(from)] {
    const c10::InferenceMode for_any_tensor;
    target.copy_(source);
  });
  if (to.is_cpu() || from.is_cpu()) driver(cuStreamSynchronize, handle(current));
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  at::Tensor target = to.resize_(from.sizes());
  return copy(target, from, false);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("copy_", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

}  // namespace stand_in

extern "C" [[gnu::visibility("default")]] void stand_in_start() {
  c10::impl::registerDeviceGuard(stand_in::kind, new stand_in::Guard);
  c10::SetAllocator(stand_in::kind, &stand_in::Allocator::get());
  at::RegisterPrivateUse1HooksInterface(new stand_in::Hooks);
}

extern "C" [[gnu::visibility("default")]] void stand_in_hold_stream(int milliseconds) {
  stand_in::enqueue([=] { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); });
}
