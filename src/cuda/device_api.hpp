// Everything that this layer needs from a GPU. driver/ implements it with the CUDA driver, and the
// tests implement it with host threads.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "cuda/kernel_args.hpp"
#include "shoal/cuda.hpp"
#include "shoal/error.hpp"

struct CUevent_st;

namespace shoal::detail::gpu {

using cuda::Stream;
using Event = CUevent_st*;
// Identifies a GPU across processes, which may number their devices differently.
using Uuid = std::array<std::byte, 16>;
using IpcHandle = std::array<std::byte, 64>;

enum class MemoryKind : bool { device, pinned_host };

struct DeviceAllocation {
  std::byte* base;
  std::size_t bytes;
  std::uint64_t id;  // Never reused in its process, though the address may be.
  bool shareable;    // IPC and peer access reach it, unlike pool, virtual or managed memory.
};

// A word of pinned host memory, by its device address, and the value to wait for or to write.
struct Flag {
  std::byte* address;
  std::uint32_t value;
};

// Any thread may use it, even while another captures a graph. Failures throw `Error`, except in the
// functions that release a resource.
class DeviceApi {
 public:
  // Lets the tests get the real device through the library's exported symbols.
  static std::shared_ptr<DeviceApi> of(const cuda::Device& handle) { return handle.device_; }

  virtual ~DeviceApi() = default;

  virtual Uuid uuid() const = 0;
  // Lets kernels here use the shareable memory of another GPU. False if that is impossible.
  virtual bool enable_peer_access(const Uuid& other) = 0;
  // Whether a fault has ended all work on the device.
  virtual bool is_broken() noexcept = 0;

  // Returns nothing unless the address is in this device's memory.
  virtual std::optional<DeviceAllocation> find(const void* address) = 0;
  virtual cuda::Device::Capacity capacity() = 0;
  virtual std::byte* allocate(std::size_t bytes, MemoryKind kind) = 0;
  virtual void free(std::byte* memory, MemoryKind kind) noexcept = 0;
  // CUDA IPC. `share` and `open` return nothing where the system does not allow it.
  virtual std::optional<IpcHandle> share(std::byte* base) = 0;
  virtual std::byte* open(const IpcHandle& handle) = 0;
  virtual void close(std::byte* base) noexcept = 0;
  // Whether streams can write and wait for flags in shared memory, which `pin` and `signal` need.
  virtual bool supports_flags() = 0;
  // Pins whole pages of host memory, and returns their device address, or null where the system
  // does not allow it. Pins of the same pages are counted.
  virtual std::byte* pin(std::byte* pages, std::size_t bytes) = 0;
  virtual void unpin(std::byte* pages) noexcept = 0;

  virtual Stream make_stream() = 0;
  virtual void destroy(Stream stream) noexcept = 0;
  virtual bool is_capturing(Stream stream) = 0;
  virtual Event make_event() = 0;
  virtual void destroy(Event event) noexcept = 0;
  virtual bool has_passed(Event event) = 0;

  // These enqueue work on a stream, and do not wait for it.
  virtual void record(Stream stream, Event event) = 0;
  virtual void wait(Stream stream, Event event) = 0;
  // The stream waits until each `awaited` flag has reached its value, and then writes the others.
  virtual void signal(Stream stream, std::span<const Flag> awaited,
                      std::span<const Flag> written) = 0;
  virtual void copy(Stream stream, const std::byte* from, std::byte* to, std::size_t bytes) = 0;
  virtual void fill(Stream stream, std::byte* to, std::byte value, std::size_t bytes) = 0;
  virtual void launch(Stream stream, const KernelArgs& args) = 0;
  virtual void launch(Stream stream, const FusedKernelArgs& args) = 0;

  // These block. Nothing waits for the whole device, which would break any graph capture on it.
  virtual void synchronize(Stream stream) = 0;
  virtual void synchronize(Event event) = 0;
};

// Whether the event has passed, or a fault has ended the work before it.
inline bool is_over(DeviceApi& device, Event event) {
  try {
    return device.has_passed(event);
  } catch (const Error&) {
    return true;
  }
}

// The one object for this GPU in this process. Throws an error that says what is missing.
std::shared_ptr<DeviceApi> open_device(int number);

}  // namespace shoal::detail::gpu
