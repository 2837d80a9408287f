// What backs ACL devices: their memory, streams and events, and the running of calls. The rest of
// the leaf checks every argument and handle first. Any thread may use all of it, and a backend is
// given only objects of its own. Failures throw `shoal::Error`.
#pragma once

#include <chrono>
#include <cstddef>
#include <exception>
#include <memory>

#include "shoal/communicator.hpp"
#include "shoal/error.hpp"

namespace shoal::ascend {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// A point in a queue.
class Mark {
 public:
  virtual ~Mark() = default;
  // Whether all that came before it has ended. Throws the error of that work, once it has.
  virtual bool wait_for(Seconds limit) const = 0;
  // Both are timed, and have been reached.
  virtual Seconds since(const Mark& earlier) const = 0;
};

// A point that queues can wait for before it is known. It gets one call of `open` or `fail`.
class Gate {
 public:
  virtual ~Gate() = default;
  virtual const Mark& mark() const = 0;
  virtual void open(const Mark& after) = 0;
  virtual void fail(const Error& error) = 0;
};

// Work in order. Adding never waits, and is done by one thread at a time. After an error a queue
// skips the rest, and keeps that error. Marks outlive their queue.
class Queue {
 public:
  virtual ~Queue() = default;
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void fill(void* to, int value, std::size_t bytes) = 0;
  // Turns infinities into the largest finite values. Only if the backend `can_saturate`.
  virtual void saturate(Output floats) = 0;
  virtual std::shared_ptr<const Mark> record(bool timed) = 0;
  virtual void wait(const Mark& mark) = 0;

  // As `record(false)->wait_for(limit)`.
  virtual bool wait_for(Seconds limit) = 0;
  // Fails the unfinished work without the peers' help. On return, none of it uses its buffers.
  virtual void abort() = 0;
};

// A communicator on a device. Its calls start in the order in which they are made, whatever their
// queues, as far as that decides how they are matched. With a null queue a call blocks.
class Link {
 public:
  virtual ~Link() = default;
  virtual void run(const Call& call, Queue* queue) = 0;
  virtual void run(const Batch& batch, Queue* queue) = 0;
  virtual std::exception_ptr error() const = 0;
  // Blocks until its calls have ended, which their own timeouts ensure. Aborts them at `limit`.
  virtual void close(Seconds limit) = 0;
};

class Backend {
 public:
  // In place of a device's number: host memory, or a thread that has set no device.
  static constexpr int host = -1;
  struct Capacity {
    std::size_t free;
    std::size_t total;
  };

  virtual ~Backend() = default;
  virtual void* allocate(std::size_t bytes, int device) = 0;
  // No unfinished work uses it.
  virtual void deallocate(void* memory, int device) = 0;
  virtual Capacity capacity(int device) = 0;
  // These two block, and take any kind of memory.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void fill(void* to, int value, std::size_t bytes) = 0;
  virtual bool can_saturate() const = 0;

  virtual std::shared_ptr<Queue> make_queue(int device) = 0;
  virtual std::unique_ptr<Gate> make_gate() = 0;
  // Never waits for a peer.
  virtual std::unique_ptr<Link> make_link(const Communicator& group, int device) = 0;
};

// Never destroyed, like all of the leaf's state: a program may use it while it exits.
Backend& cpu_backend();
// Throws an error that says what is missing.
Backend& cuda_backend();

}  // namespace shoal::ascend
