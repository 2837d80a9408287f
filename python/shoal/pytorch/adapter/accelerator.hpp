// Support for tensors on a GPU. It uses only c10's device-neutral interfaces, so the adapter needs
// no CUDA header and is the same for every build of PyTorch.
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

// A group's communicators. Calls on device memory run on `gpu`, and all others on `host`.
struct Communicators {
  void set_timeout(std::chrono::milliseconds timeout) const;
  void abort() const;
  std::exception_ptr error() const;

  Communicator host;
  std::optional<cuda::Communicator> gpu{};
};

// The streams of an operation whose tensors are on a device.
struct StreamPair {
  c10::Stream caller;
  c10::Stream side;  // Waits for an asynchronous operation, and copies its results out.
};

inline cuda::Stream native(c10::Stream stream) {
  return static_cast<cuda::Stream>(stream.native_handle());
}

// A device event that is reached when an operation's results are ready. Any thread may use it.
class ReadyEvent {
 public:
  explicit ReadyEvent(c10::Stream stream);
  ~ReadyEvent();

  bool is_reached() const { return event_.query(); }
  void block_current_stream() const;

 private:
  c10::Event event_;
};

// A process group's GPU communicator and side streams. Any thread may use it. With
// SHOAL_DEVICE=cuda (the "direct path") calls run on device memory, and otherwise on host copies.
class Accelerator {
 public:
  // Throws on a bad SHOAL_DEVICE.
  Accelerator();

  // Precedes each operation on `device`. On the direct path it sets `comms.gpu`. Otherwise it
  // synchronises the caller's stream, so that any stream may then copy the tensors.
  StreamPair prepare(const char* call, c10::Device device, Communicators& comms,
                     std::chrono::milliseconds timeout);
  // Empty until the first call on the direct path.
  std::optional<cuda::Communicator> gpu();
  // The streams on which the calling thread may have GPU calls in flight, if `gpu` exists.
  std::optional<StreamPair> streams_in_use();
  void close();
  bool is_direct() const { return is_direct_; }

 private:
  StreamPair streams_of(c10::Device device);

  const bool is_direct_;
  std::mutex mutex_;
  std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, c10::Stream> side_streams_;
  std::optional<cuda::Communicator> gpu_;
  c10::Device gpu_device_ = c10::kCPU;
};

}  // namespace shoal::pytorch
