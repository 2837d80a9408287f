#include "accelerator.hpp"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "errors.hpp"

namespace shoal::pytorch {
namespace {

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool asks_for_direct_path() {
  const std::string_view device = setting("SHOAL_DEVICE");
  if (device.empty() || device == "cpu" || device == "cuda") return device == "cuda";
  fail(ErrorCode::invalid_argument, '"', device,
       "\" is not a valid SHOAL_DEVICE. Choose from: cpu, cuda.");
}

void announce_path(c10::Device device, bool is_direct) {
  if (setting("SHOAL_LOG") != "info" && setting("SHOAL_LOG") != "debug") return;
  const char* path = is_direct ? "stay there, as SHOAL_DEVICE=cuda asks"
                               : "go through host memory. SHOAL_DEVICE=cuda keeps them on the GPU";
  std::fputs(c10::str("shoal info: tensors on ", device, " ", path, ".\n").c_str(), stderr);
}

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

void Communicators::set_timeout(std::chrono::milliseconds timeout) const {
  host.set_timeout(timeout);
  if (gpu) gpu->set_timeout(timeout);
}

void Communicators::abort() const {
  if (gpu) gpu->abort();
  host.abort();
}

std::exception_ptr Communicators::error() const {
  const std::exception_ptr first = gpu ? gpu->error() : nullptr;
  return first ? first : host.error();
}

ReadyEvent::ReadyEvent(c10::Stream stream) : event_(stream.device_type()) { event_.record(stream); }

// Destroying an event starts a context on the thread's current GPU, which on our threads is GPU 0.
ReadyEvent::~ReadyEvent() {
  try {
    const c10::DeviceGuard current(event_.device());
    const c10::Event last = std::move(event_);
  } catch (const std::exception&) {
    // The device has failed, or the process is ending.
  }
}

void ReadyEvent::block_current_stream() const { event_.block(current_stream(event_.device())); }

Accelerator::Accelerator() : is_direct_(asks_for_direct_path()) {}

StreamPair Accelerator::streams_of(c10::Device device) {
  const c10::impl::VirtualGuardImpl devices(device.type());
  const std::pair key(device.type(), device.index());
  auto side = side_streams_.find(key);
  if (side == side_streams_.end()) {
    side = side_streams_.emplace(key, devices.getStreamFromGlobalPool(device, true)).first;
  }
  return {devices.getStream(device), side->second};
}

StreamPair Accelerator::prepare(const char* call, c10::Device device, Communicators& comms,
                                std::chrono::milliseconds timeout) {
  if (!at::accelerator::isAccelerator(device.type())) {
    refuse(call, "a tensor is on ", device, ", not on the CPU or a GPU");
  }
  static std::once_flag announced;
  std::call_once(announced, announce_path, device, is_direct_);

  std::unique_lock lock(mutex_);
  const StreamPair streams = streams_of(device);
  if (!is_direct_) {
    lock.unlock();
    streams.caller.synchronize();
    return streams;
  }
  if (!gpu_) {
    gpu_.emplace(comms.host, device.index());
    gpu_->set_timeout(timeout);
    gpu_device_ = device;
  } else if (device != gpu_device_) {
    refuse(call, "a tensor is on ", device, ", but this rank has used the group on ", gpu_device_,
           ". With SHOAL_DEVICE=cuda, each device needs a group of its own");
  }
  comms.gpu = gpu_;
  lock.unlock();
  if (const std::exception_ptr error = comms.error()) {
    // Peers may be waiting in the GPU communicator, which does not see the host one fail.
    comms.gpu->abort();
    std::rethrow_exception(error);
  }
  return streams;
}

std::optional<cuda::Communicator> Accelerator::gpu() {
  const std::lock_guard lock(mutex_);
  return gpu_;
}

std::optional<StreamPair> Accelerator::streams_in_use() {
  const std::lock_guard lock(mutex_);
  return gpu_ ? std::optional(streams_of(gpu_device_)) : std::nullopt;
}

void Accelerator::close() {
  std::unique_lock lock(mutex_);
  const auto last = std::exchange(gpu_, std::nullopt);
  lock.unlock();
}

}  // namespace shoal::pytorch
