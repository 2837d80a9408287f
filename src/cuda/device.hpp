// All that the layer asks of a GPU. driver/ implements it with CUDA, and the tests with threads.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "cuda/table.hpp"
#include "shoal/cuda.hpp"
#include "shoal/error.hpp"

struct CUevent_st;

namespace shoal::detail::gpu {

using cuda::Stream;
using Event = CUevent_st*;
// The same in every process, which a device's number is not.
using Uuid = std::array<std::byte, 16>;
using IpcHandle = std::array<std::byte, 64>;

enum class Residence : bool { device, pinned_host };

struct Allocation {
  std::byte* base;
  std::size_t bytes;
  std::uint64_t id;  // Never reused in its process, though the address may be.
  bool shareable;    // By IPC and peer access. Pools, virtual and managed memory are not.
};

// A word of pinned host memory as the device sees it, and a value that it is to reach.
struct Flag {
  std::byte* address;
  std::uint32_t value;
};

// Any thread may use it, also while another captures a graph. A failure throws `Error`, except in
// what gives a resource back.
class Device {
 public:
  // For the tests, which reach the library only through its exported symbols.
  static std::shared_ptr<Device> behind(const cuda::Device& handle) { return handle.device_; }

  virtual ~Device() = default;

  virtual Uuid uuid() const = 0;
  // Whether kernels here can use the shareable memory of another GPU. If so, it lets them.
  virtual bool reach(const Uuid& other) = 0;
  // Whether a fault has ended all work on the device.
  virtual bool is_broken() noexcept = 0;

  // Nothing unless the address is in this device's memory.
  virtual std::optional<Allocation> find(const void* address) = 0;
  virtual cuda::Device::Capacity capacity() = 0;
  virtual std::byte* allocate(std::size_t bytes, Residence residence) = 0;
  virtual void free(std::byte* memory, Residence residence) noexcept = 0;
  // Both give nothing where the system does not allow it.
  virtual std::optional<IpcHandle> share(std::byte* base) = 0;
  virtual std::byte* open(const IpcHandle& handle) = 0;
  virtual void close(std::byte* base) noexcept = 0;
  // Whether streams can raise and wait for flags in shared memory. Only then may `pin` and `signal`
  // be called.
  virtual bool supports_flags() = 0;
  // Returns the device's address for whole pages of the host, or null where the system does not
  // allow it. Calls for the same pages nest.
  virtual std::byte* pin(std::byte* pages, std::size_t bytes) = 0;
  virtual void unpin(std::byte* pages) noexcept = 0;

  virtual Stream make_stream() = 0;
  virtual void destroy(Stream stream) noexcept = 0;
  virtual bool is_capturing(Stream stream) = 0;
  virtual Event make_event() = 0;
  virtual void destroy(Event event) noexcept = 0;
  virtual bool has_passed(Event event) = 0;

  // These add to a stream, and return.
  virtual void record(Stream stream, Event event) = 0;
  virtual void wait(Stream stream, Event event) = 0;
  // Waits for the first flags, and then raises the others.
  virtual void signal(Stream stream, std::span<const Flag> awaited,
                      std::span<const Flag> raised) = 0;
  virtual void copy(Stream stream, const std::byte* from, std::byte* to, std::size_t bytes) = 0;
  virtual void fill(Stream stream, std::byte* to, std::byte value, std::size_t bytes) = 0;
  virtual void launch(Stream stream, const Table& table) = 0;
  virtual void launch(Stream stream, const FusedTable& table) = 0;

  // These block. Nothing waits for the whole device, which would break any graph capture on it.
  virtual void synchronize(Stream stream) = 0;
  virtual void synchronize(Event event) = 0;
};

// Whether the event has passed, or a fault has ended the work before it.
inline bool is_over(Device& device, Event event) {
  try {
    return device.has_passed(event);
  } catch (const Error&) {
    return true;
  }
}

// The one object for this GPU in this process. Throws an error that says what is missing.
std::shared_ptr<Device> open_device(int number);

}  // namespace shoal::detail::gpu
