// One rank's GPU for `shoal bench --device cuda`, with a stream and two buffers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <type_traits>

#include "shoal/cuda.hpp"

namespace shoal::cli {

class Gpu {
 public:
  // Ranks are assigned to the GPUs round-robin.
  Gpu(const Communicator& world, std::size_t buffer_bytes)
      : number_(world.rank() % std::max(1, cuda::device_count())),
        device_(number_),
        stream_(device_.make_stream(),
                [device = device_](cuda::Stream stream) { device.destroy(stream); }),
        input_(allocate(buffer_bytes)),
        output_(allocate(buffer_bytes)),
        communicator_(world, number_) {}

  std::byte* input() const { return input_.get(); }
  std::byte* output() const { return output_.get(); }

  // Both return when the GPU has finished.
  void copy(const std::byte* from, std::byte* to, std::size_t bytes) const {
    device_.copy(stream_.get(), from, to, bytes);
    device_.synchronize(stream_.get());
  }
  template <class CallOrBatch>
  void run(const CallOrBatch& calls) const {
    communicator_.on(stream_.get()).run(calls);
    communicator_.synchronize(stream_.get());
  }

 private:
  std::shared_ptr<std::byte> allocate(std::size_t bytes) const {
    return {static_cast<std::byte*>(device_.allocate(bytes)),
            [device = device_](std::byte* memory) { device.deallocate(memory); }};
  }

  int number_;
  cuda::Device device_;
  std::shared_ptr<std::remove_pointer_t<cuda::Stream>> stream_;
  std::shared_ptr<std::byte> input_;
  std::shared_ptr<std::byte> output_;
  cuda::Communicator communicator_;
};

}  // namespace shoal::cli
