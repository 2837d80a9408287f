// Tensors on a GPU. All here goes through c10's interfaces for any device, so the adapter needs no
// CUDA header, and is the same for every build of PyTorch.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <chrono>
#include <map>
#include <mutex>
#include <optional>

#include "shoal/communicator.hpp"
#include "shoal/cuda.hpp"

namespace shoal::pytorch {

// What a request's calls run on: `gpu` if they are made on device memory, and otherwise `host`.
struct Carrier {
  void set_timeout(std::chrono::milliseconds timeout) const;
  void abort() const;
  std::exception_ptr error() const;

  Communicator host;
  std::optional<cuda::Communicator> gpu{};
};

// Of a request whose tensors are on a device.
struct Streams {
  c10::Stream caller;
  c10::Stream aside;  // Follows an asynchronous request's calls, and delivers its results.
};

inline cuda::Stream native(c10::Stream stream) {
  return static_cast<cuda::Stream>(stream.native_handle());
}

// The point of a stream at which a request's results are there. Any thread may use it.
class Arrival {
 public:
  explicit Arrival(c10::Stream stream);
  ~Arrival();

  bool has_passed() const { return event_.query(); }
  // Makes this thread's current stream follow it.
  void join() const;

 private:
  c10::Event event_;
};

// A process group's use of devices. Any thread may use it.
class Accelerator {
 public:
  // Throws on a bad SHOAL_DEVICE.
  Accelerator();

  // Readies a request on `device`. On the direct path `carrier` gets its `gpu`, and on the other
  // this waits for the caller's stream, so that the tensors may be copied on any.
  Streams prepare(const char* call, c10::Device device, Carrier& carrier,
                  std::chrono::milliseconds timeout);
  // Nothing before the first call on the direct path.
  std::optional<cuda::Communicator> gpu();
  // The streams on which the calling thread may have calls of `gpu` under way, if there is one.
  std::optional<Streams> streams_in_use();
  void close();

 private:
  Streams streams_of(c10::Device device);

  const bool is_direct_;
  std::mutex mutex_;
  std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, c10::Stream> asides_;
  std::optional<cuda::Communicator> gpu_;
  c10::Device gpu_device_ = c10::kCPU;
};

}  // namespace shoal::pytorch
