// The device's indices, streams and events. An operator has ended when its call returns, so streams
// are only names, and an event is the time at which it was recorded.
#include "device.hpp"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/Resize.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/pybind.h>

#include <array>
#include <atomic>
#include <chrono>

#include "generator.hpp"
#include "memory.hpp"
#include "pending_work.hpp"
#include "registration.hpp"

namespace shoal::pytorch::npu {
namespace {

using EventTime = std::chrono::steady_clock::time_point;

c10::DeviceIndex device_count = 0;  // 0 until the device has been started.
thread_local std::array<c10::StreamId, max_devices> current_streams{};

struct DeviceGuardImpl final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream_on(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, device_at(device.index()), id);
  }

  c10::DeviceType type() const override { return device_type; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {device_type, current_index}; }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {device_type, std::exchange(current_index, device_at(device.index()).index())};
  }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.index() >= 0 && device.index() < device_count) current_index = device.index();
  }
  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override { return {}; }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    finish_work_on(device_at(index).index());
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream_on(device, current_streams[device_at(device.index()).index()]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    c10::StreamId& current = current_streams[device_at(next.device_index()).index()];
    return stream_on(next.device(), std::exchange(current, next.id()));
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> made = 0;
    return stream_on(device, ++made);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*is_urgent*/) const override {
    return getNewStream(device, 0);
  }
  // To the C interfaces, the null stream means that a call blocks.
  void* getStreamNativeHandle(c10::Stream /*stream*/) const override { return nullptr; }
  bool queryStream(const c10::Stream& /*stream*/) const override { return true; }
  void synchronizeStream(const c10::Stream& /*stream*/) const override {}

  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new EventTime;
    *static_cast<EventTime*>(*event) = EventTime::clock::now();
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override {}
  double elapsedTime(void* first, void* second, c10::DeviceIndex /*index*/) const override {
    const auto time = *static_cast<EventTime*>(second) - *static_cast<EventTime*>(first);
    return std::chrono::duration<double, std::milli>(time).count();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<EventTime*>(event);
  }
};

struct DeviceHooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_index; }
  void setCurrentDevice(c10::DeviceIndex index) const override { exchangeDevice(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return std::exchange(current_index, device_at(index).index());
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }
  at::Device getDeviceFromPtr(void* /*data*/) const override { return device_at(-1); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(device_at(index));
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(device_at(index));
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    // On the chip, `record_stream` keeps the old memory for the collectives that still use it.
    finish_work_using(storage);
    at::native::resize_bytes_cpu(host_storage(storage).unsafeGetStorageImpl(), bytes);
    follow_host_storage(storage);
  }
};

void start_device(int count) {
  TORCH_CHECK_VALUE(count > 0 && count <= max_devices, "there can be 1 to ", max_devices,
                    " npu devices, not ", count, ".");
  if (std::exchange(device_count, static_cast<c10::DeviceIndex>(count)) != 0) return;
  c10::impl::registerDeviceGuard(device_type, new DeviceGuardImpl);
  c10::SetAllocator(device_type, &device_allocator());
  at::RegisterPrivateUse1HooksInterface(new DeviceHooks);
  register_operators();
  register_autocast();
}

}  // namespace

c10::Device device_at(c10::DeviceIndex index) {
  TORCH_CHECK(index < device_count, "there is no npu:", int{index}, ": the devices are 0 to ",
              device_count - 1, ". SHOAL_DEVICE_COUNT sets their number.");
  return {device_type, index < 0 ? current_index : index};
}

bool is_npu(c10::Device device) { return device.type() == device_type && device_count != 0; }

bool has_internal_format(const at::Tensor& tensor) {
  return format_of(tensor.storage()) > plain_format;
}

void bind_device(pybind11::module_& module) {
  module.def("start", &start_device);
  module.def("default_generator",
             [](c10::DeviceIndex index) { return default_generator(device_at(index)); });
  module.def("format_of", [](const at::Tensor& tensor) { return format_of(tensor.storage()); });
  module.def("set_format",
             [](const at::Tensor& tensor, int format) { set_format(tensor.storage(), format); });
}

}  // namespace shoal::pytorch::npu
