// A GPU made of threads and memory files, as strict as a real one: its streams run behind the host,
// and a kernel that touches memory which it may not breaks the device.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <limits>
#include <memory>

#include "cuda/device_api.hpp"
#include "cuda/stand_in/kernels.hpp"

namespace shoal::test {

class HostDevice : public detail::gpu::DeviceApi {
 public:
  struct Traits {
    int number = 0;  // Devices with one number are one GPU, in any process.
    bool has_peer_access = true;
    bool has_ipc = true;
    bool has_flags = true;
  };
  static std::shared_ptr<HostDevice> make(const Traits& traits);

  // As from a stream-ordered pool.
  virtual std::byte* allocate_unshareable(std::size_t bytes) = 0;
  // Blocks until all streams are idle.
  virtual void drain() noexcept = 0;
  // These add to a stream, and return.
  virtual void add(cuda::Stream stream, const std::function<void()>& item) = 0;
  virtual void run(cuda::Stream stream, Kernel kernel, detail::gpu::LaunchGrid grid,
                   const detail::gpu::KernelArgs& args) = 0;
  virtual void run(cuda::Stream stream, Kernel kernel, detail::gpu::LaunchGrid grid,
                   const detail::gpu::FusedKernelArgs& args) = 0;

  std::atomic<std::size_t> largest_allocation{std::numeric_limits<std::size_t>::max()};
  std::atomic<std::size_t> largest_pinned_allocation{std::numeric_limits<std::size_t>::max()};
  // Called before each kernel is added to its stream, and each is run.
  std::function<void()> before_launch;
  std::function<void()> before_kernel;

  // These two leave out the kernel that copies the cancellation word from the host.
  std::atomic<std::size_t> launches{0};
  std::atomic<std::size_t> kernel_bytes{0};  // Read and written.
  // This process's device memory. What is freed while it is open elsewhere stays counted.
  std::atomic<std::size_t> bytes_in_use{0};
  // Frees of memory that another process has open, which CUDA leaves undefined.
  std::atomic<std::size_t> undefined_frees{0};
  std::atomic<std::size_t> opens{0};
  std::atomic<std::size_t> closes{0};
};

}  // namespace shoal::test
