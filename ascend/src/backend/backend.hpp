// The interface between the Ascend API and what runs its devices: the CPU, or CUDA GPUs. The API
// checks every argument and handle first. Failures throw `shoal::Error`.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>

#include "backend/events.hpp"
#include "shoal/communicator.hpp"

namespace shoal::ascend {

// A point in a queue. `*time` says when that was reached, once `event` has succeeded.
struct EventRecord {
  Event event;
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();
};

// A device's work, in the order of a `shoal::Stream`: adding never waits, and after an error the
// rest is skipped. One thread at a time may use it, except that any may call `abort`.
class DeviceQueue {
 public:
  static constexpr int no_gpu = -1;

  explicit DeviceQueue(int gpu = no_gpu) : gpu(gpu) {}
  virtual ~DeviceQueue() = default;
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void fill(void* to, int value, std::size_t bytes) = 0;
  // Turns infinities into the largest finite values. Only if the back end `can_saturate`.
  virtual void saturate(Output /*floats*/) {
    throw Error(ErrorCode::unsupported, "this device cannot saturate.");
  }

  // An event that is reached once the work so far has ended, and no longer uses its buffers.
  Event end() {
    end_batch();
    return stream.record();
  }
  EventRecord record() {
    EventRecord made;
    end_batch();
    stream.then([time = made.time] { *time = Clock::now(); });
    made.event = stream.record();
    return made;
  }
  void wait(const Event& event) {
    end_batch();
    stream.wait(event);
  }
  // Fails the unfinished work without the peers' help. On return, none of it uses its buffers.
  // No work may be added afterwards.
  void abort() {
    stop_work();
    stream.abort();
    has_ended(stream.record(), Seconds::max());
  }

  const Stream stream;
  const int gpu;
  const std::uint64_t id = ++count_;  // Never reused, unlike the queue's address.

 private:
  // Makes `stream` wait until the device has finished what it was given, before its next item.
  virtual void end_batch() {}
  // Waits for the work that is under way outside `stream`, and starts no more.
  virtual void stop_work() = 0;

  static inline std::atomic<std::uint64_t> count_{0};
};

// A communicator on a device. Calls that are matched by their order start in the order in which
// they are made, whatever their queues. With a null queue a call blocks. Any thread may use it.
class CommBackend {
 public:
  virtual ~CommBackend() = default;
  virtual void run(const Call& call, DeviceQueue* queue) = 0;
  virtual void run(const Batch& batch, DeviceQueue* queue) = 0;
  virtual std::exception_ptr error() const = 0;
  // Blocks until its calls have ended, which their own timeouts ensure. Aborts them at `limit`.
  virtual void close(Seconds limit) = 0;
};

// Any thread may use it.
class DeviceBackend {
 public:
  // The device number of host memory, and of a thread that has set no device.
  static constexpr int host = -1;
  struct MemoryInfo {
    std::size_t free;
    std::size_t total;
  };

  virtual ~DeviceBackend() = default;
  virtual void* allocate(std::size_t bytes, int device) = 0;
  // The caller ensures that no unfinished work uses the memory.
  virtual void deallocate(void* memory, int device) = 0;
  virtual MemoryInfo capacity(int device) = 0;
  // These two block, and take any kind of memory.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void fill(void* to, int value, std::size_t bytes) = 0;
  virtual bool can_saturate() const = 0;

  virtual std::shared_ptr<DeviceQueue> make_queue(int device) = 0;
  // Never waits for a peer.
  virtual std::unique_ptr<CommBackend> make_comm(const Communicator& group, int device) = 0;
};

// Back ends are never destroyed, since a program may use them while it exits.
DeviceBackend& cpu_backend();
// Throws an error that says what is missing.
DeviceBackend& cuda_backend();

}  // namespace shoal::ascend
