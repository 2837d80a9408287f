#include "backend/cuda_queue.hpp"

#include <atomic>
#include <cstring>
#include <utility>

#include "support/thread.hpp"

namespace shoal::ascend {
namespace {

// Returns what `action` throws, as an `Error`.
template <class Action>
std::exception_ptr failure_of(const Action& action) {
  try {
    action();
    return nullptr;
  } catch (const Error&) {
    return std::current_exception();
  } catch (const std::exception& error) {
    return std::make_exception_ptr(Error(ErrorCode::system, error.what()));
  }
}

Error stream_aborted() { return {ErrorCode::aborted, "the stream was aborted."}; }

void abort_communicator(const CudaQueue::SharedComm& communicator) {
  if (communicator) failure_of([&] { communicator->abort(); });
}

}  // namespace

// Consecutive pieces of work form a batch, which the CUDA stream keeps in order. So only the last
// waits for the GPU before it is done. After a failure or an abort, the rest of a batch is skipped.
struct CudaQueue::GpuWork {
  // `stream` destroys the items that it skips, which then still have their communicator.
  ~GpuWork() { abort_communicator(communicator); }

  Enqueue enqueue;
  SharedComm communicator;
  const Event done = Event::pending();
  std::atomic<bool> ends_batch{true};
};

CudaQueue::CudaQueue(const cuda::Device& device, int gpu, GpuMemory& memory)
    : DeviceQueue(gpu), device_(device), memory_(memory), cuda_stream_(device.make_stream()) {
  try {
    worker_ = start_thread("shoal-stream", [this] { run_worker(); });
  } catch (const Error&) {
    device_.destroy(cuda_stream_);
    throw;
  }
}

CudaQueue::~CudaQueue() {
  abort();
  device_.destroy(cuda_stream_);
}

void CudaQueue::add(Enqueue enqueue, SharedComm communicator) {
  auto work = std::make_shared<GpuWork>();
  work->enqueue = std::move(enqueue);
  work->communicator = std::move(communicator);
  const Event done = work->done;
  const std::weak_ptr<GpuWork> previous = std::exchange(last_, work);
  {
    const std::lock_guard lock(mutex_);
    while (!unfinished_.empty() && unfinished_.front().expired()) unfinished_.pop_front();
    unfinished_.push_back(work);
  }
  stream.then([this, work = std::move(work)]() mutable {
    const std::lock_guard lock(mutex_);
    if (is_stopped_) throw stream_aborted();
    current_ = std::move(work);
    changed_.notify_one();
  });
  stream.wait(done);
  if (const auto unfinished = previous.lock()) unfinished->ends_batch = false;
}

void CudaQueue::run_worker() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return current_ || is_stopping_; });
    if (is_stopping_) return;
    const std::shared_ptr<GpuWork> work = current_;
    lock.unlock();
    const std::exception_ptr error = failure_of([&] { work->enqueue(cuda_stream_); });
    if (error) abort_communicator(work->communicator);
    lock.lock();
    if (work->communicator) in_use_.insert(std::exchange(work->communicator, nullptr));
    current_ = nullptr;
    lock.unlock();
    const std::exception_ptr on_gpu = work->ends_batch || error ? drain() : nullptr;
    work->done.resolve(event_with(error ? error : on_gpu));
  }
}

// Waits for the GPU, and asks the communicators, as a rank may die after its call was enqueued.
std::exception_ptr CudaQueue::drain() {
  return failure_of([&] {
    for (const SharedComm& each : std::exchange(in_use_, {})) each->synchronize(cuda_stream_);
    device_.synchronize(cuda_stream_);
  });
}

void CudaQueue::stop_work() {
  std::call_once(stop_once_, [&] {
    std::unique_lock lock(mutex_);
    is_stopping_ = true;
    changed_.notify_one();
    std::set<SharedComm> unstarted;
    for (const auto& each : unfinished_) {
      if (const auto work = each.lock()) unstarted.insert(work->communicator);
    }
    lock.unlock();
    for (const SharedComm& each : unstarted) abort_communicator(each);
    worker_.join();
    drain();
    lock.lock();
    is_stopped_ = true;
    // Work that came meanwhile has kept `stream` from reaching its events too early.
    const std::shared_ptr<GpuWork> held = std::move(current_);
    lock.unlock();
    if (held) held->done.resolve(event_with(std::make_exception_ptr(stream_aborted())));
  });
}

void CudaQueue::copy(void* to, const void* from, std::size_t bytes) {
  const bool to_host = memory_.owner_of(to) == nullptr;
  const bool from_host = memory_.owner_of(from) == nullptr;
  add([=, this](cuda::Stream on) {
    // CUDA may access unpinned host memory at once, and not in the stream's order.
    if (to_host || from_host) device_.synchronize(on);
    if (!to_host || !from_host) return device_.copy(on, from, to, bytes);
    std::memmove(to, from, bytes);
  });
}

void CudaQueue::fill(void* to, int value, std::size_t bytes) {
  const bool on_host = memory_.owner_of(to) == nullptr;
  add([=, this](cuda::Stream on) {
    if (!on_host) return device_.fill(on, to, static_cast<std::byte>(value), bytes);
    device_.synchronize(on);
    std::memset(to, value, bytes);
  });
}

}  // namespace shoal::ascend
