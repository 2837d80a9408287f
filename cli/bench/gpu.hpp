#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>

#include "shoal/cuda.hpp"

namespace shoal::cli {

// One rank's GPU, with a stream and two buffers. Ranks are dealt out to the GPUs in turn.
class Gpu {
 public:
  Gpu(const Communicator& world, std::size_t buffer_bytes);

  std::byte* input() const { return input_.get(); }
  std::byte* output() const { return output_.get(); }

  // Both return when the GPU has finished.
  void copy(const std::byte* from, std::byte* to, std::size_t bytes) const;
  template <class CallOrBatch>
  void run(const CallOrBatch& calls) const {
    communicator_.on(stream_.get()).run(calls);
    communicator_.synchronize(stream_.get());
  }

 private:
  std::shared_ptr<std::byte> allocate(std::size_t bytes) const;

  int number_;
  cuda::Device device_;
  std::shared_ptr<std::remove_pointer_t<cuda::Stream>> stream_;
  std::shared_ptr<std::byte> input_;
  std::shared_ptr<std::byte> output_;
  cuda::Communicator communicator_;
};

}  // namespace shoal::cli
