#include "bench/gpu.hpp"

#include <algorithm>

namespace shoal::cli {

Gpu::Gpu(const Communicator& world, std::size_t buffer_bytes)
    : number_(world.rank() % std::max(1, cuda::device_count())),
      device_(number_),
      stream_(device_.make_stream(),
              [device = device_](cuda::Stream stream) { device.destroy(stream); }),
      input_(allocate(buffer_bytes)),
      output_(allocate(buffer_bytes)),
      communicator_(world, number_) {}

std::shared_ptr<std::byte> Gpu::allocate(std::size_t bytes) const {
  return {static_cast<std::byte*>(device_.allocate(bytes)),
          [device = device_](std::byte* memory) { device.deallocate(memory); }};
}

void Gpu::copy(const std::byte* from, std::byte* to, std::size_t bytes) const {
  device_.copy(stream_.get(), from, to, bytes);
  device_.synchronize(stream_.get());
}

}  // namespace shoal::cli
