// Calls on GPU memory, ordered on CUDA streams. Any number of ranks may share a GPU.
// This header needs no CUDA header, and the library loads the driver only when it is asked to.
#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "shoal/call.hpp"
#include "shoal/communicator.hpp"
#include "shoal/export.hpp"

struct CUstream_st;

namespace shoal::detail::gpu {
class CallQueue;
class DeviceApi;
class IpcMemory;
struct GpuTask;
}  // namespace shoal::detail::gpu

namespace shoal::cuda {

/// A `cudaStream_t` or `CUstream` of the device's primary context. Null is the default stream.
using Stream = CUstream_st*;

/// The GPUs that Shoal can use: 0 without a driver, or in a build without CUDA.
SHOAL_API int device_count();

/// Memory and streams, for programs that do not link to the CUDA runtime: a cheap handle, which any
/// thread may use. What it has made is valid while a copy of it lives.
class SHOAL_API Device {
 public:
  /// Throws an error that says what is missing: the kernels, the driver or this GPU.
  explicit Device(int number);
  /// Uses another implementation of the device, as the tests do.
  explicit Device(const std::shared_ptr<detail::gpu::DeviceApi>& device);

  struct Capacity {
    std::size_t free;
    std::size_t total;
  };
  /// Free and total device memory, in bytes.
  Capacity capacity() const;
  /// Returns null for no bytes. Other processes use this memory in place, whereas memory from any
  /// other allocator is copied to a staging buffer.
  void* allocate(std::size_t bytes) const;
  /// As `cudaFree`, but first waits for other processes to close the memory. If that takes them
  /// over a second, this returns, and the memory is freed later.
  void deallocate(void* memory) const noexcept;
  /// A stream that does not wait for the default one.
  Stream make_stream() const;
  void destroy(Stream stream) const noexcept;
  /// Adds a copy to the stream. Either end may be host memory, which must live until it has run.
  void copy(Stream stream, const void* from, void* to, std::size_t bytes) const;
  /// Adds a fill of device memory to the stream.
  void fill(Stream stream, void* to, std::byte value, std::size_t bytes) const;
  /// Blocks until the stream is idle.
  void synchronize(Stream stream) const;

 private:
  friend class detail::gpu::DeviceApi;
  std::shared_ptr<detail::gpu::DeviceApi> device_;
  std::shared_ptr<detail::gpu::IpcMemory> memory_;
};

/// While it lives, this thread's CUDA calls that allocate, free or wait do not break a graph that
/// another thread is capturing. Shoal's own calls need none. It does nothing without a driver.
class SHOAL_API RelaxedCaptureMode {
 public:
  RelaxedCaptureMode();
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode& operator=(const RelaxedCaptureMode&) = delete;
  ~RelaxedCaptureMode();

 private:
  std::optional<int> before_;
};

struct Options {
  /// Sends this rank's calls through pinned host memory, as where GPUs cannot reach each other.
  bool host_staging = false;
};

/// An asynchronous call. It is *enqueued* once all its ranks have made it and its work is in a CUDA
/// stream, and it *completes* when the GPU has run that. It goes on whether or not anybody waits,
/// and keeps its communicator alive. Any thread may use it. `test`, the waits and `synchronize`
/// throw the call's error, if any.
class SHOAL_API Work {
 public:
  /// A call that has already completed.
  Work() = default;

  /// Whether the call has completed. Never waits, and throws only once the GPU is done with it.
  bool test() const;
  /// Blocks until the call is enqueued, and makes what is later added to `stream` follow it.
  void wait(Stream stream) const;
  /// As `wait`, but returns false after `limit`, and the call goes on.
  bool wait_for(Stream stream, std::chrono::duration<double> limit) const;
  /// Blocks until the call has completed.
  void synchronize() const;
  /// Runs `callback` once the call is enqueued or has failed, with its error or null: at once if it
  /// already is, otherwise on whichever thread sees it happen. `wait` then returns at once.
  /// The callback may start asynchronous calls, but not block. What it throws becomes a warning.
  void then(const std::function<void(std::exception_ptr)>& callback) const;

 private:
  friend class AsyncCalls;

  std::shared_ptr<detail::gpu::CallQueue> queue_;
  std::shared_ptr<detail::gpu::GpuTask> task_;
};

/// Calls that are enqueued on a stream. Each blocks until its peers have made it too, but not until
/// the GPU has run it. So a `send` waits for its `recv`: put both directions in a `Batch`.
class SHOAL_API StreamCalls : public Calls<StreamCalls> {
 public:
  void run(const Call& call) const;
  void run(const Batch& batch) const;

 private:
  friend class Communicator;
  StreamCalls(std::shared_ptr<detail::gpu::CallQueue> queue, Stream stream)
      : queue_(std::move(queue)), stream_(stream) {}

  std::shared_ptr<detail::gpu::CallQueue> queue_;
  Stream stream_;
};

/// Calls that run on a side stream, after the work that a stream holds now. None waits for a peer.
class SHOAL_API AsyncCalls : public Calls<AsyncCalls> {
 public:
  Work run(const Call& call) const;
  Work run(const Batch& batch) const;

 private:
  friend class Communicator;
  AsyncCalls(std::shared_ptr<detail::gpu::CallQueue> queue, Stream stream)
      : queue_(std::move(queue)), stream_(stream) {}
  Work start(std::span<const Call> calls) const;

  std::shared_ptr<detail::gpu::CallQueue> queue_;
  Stream stream_;
};

/// One rank's place in a group of GPU ranks: a cheap handle, whose copies share the group. Any
/// thread may use it, as long as the collectives start in the same order on every rank.
///
/// Buffers are memory of this rank's device, and belong to a call until the GPU has completed it.
/// A bad argument throws before anything is sent, and changes nothing. A send or receive that is
/// cancelled, or whose peer goes while nobody waits for it, fails alone. Any other error fails the
/// communicator for good, on all ranks. Streams then run on, but outputs are undefined.
///
/// Destroying the last copy and all `Work` cancels the unmatched sends and receives, aborts other
/// calls that are not yet enqueued, and waits for the GPU to complete the rest.
class SHOAL_API Communicator {
 public:
  /// The ranks, name and timeout are those of `host`, but the order of calls and the failures are
  /// its own. All members make one, in the same order, and none waits for another.
  Communicator(const shoal::Communicator& host, int device, const Options& options = {});
  /// Uses another implementation of the device, as the tests do.
  Communicator(const shoal::Communicator& host,
               const std::shared_ptr<detail::gpu::DeviceApi>& device, const Options& options = {});

  int rank() const;
  int size() const;

  /// `gpu.on(stream).all_reduce(in, out)`
  StreamCalls on(Stream stream) const { return {queue_, stream}; }
  /// `Work work = gpu.after(stream).all_reduce(in, out)`
  AsyncCalls after(Stream stream) const { return {queue_, stream}; }

  /// Blocks until the stream is idle. Throws if the communicator has failed, which is how a program
  /// learns of a rank that died after a call was enqueued.
  void synchronize(Stream stream) const;
  /// Sets the timeout of this rank's unfinished and later calls.
  void set_timeout(std::chrono::duration<double> timeout) const;
  /// Fails the communicator without the peers' help. Calls that are enqueued still run.
  void abort() const;
  /// The error that failed the communicator on any rank, or null.
  std::exception_ptr error() const;

 private:
  std::shared_ptr<detail::gpu::CallQueue> queue_;
};

}  // namespace shoal::cuda
