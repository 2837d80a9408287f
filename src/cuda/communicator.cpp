// The public classes of shoal/cuda.hpp, which only forward to `DeviceApi` and `CallQueue`.
#include "cuda/call_queue.hpp"
#include "engine/progress/callbacks.hpp"
#include "shoal/cuda.hpp"

namespace shoal::cuda {

using detail::gpu::CallQueue;

Device::Device(int number) : Device(detail::gpu::open_device(number)) {}

Device::Device(const std::shared_ptr<detail::gpu::DeviceApi>& device)
    : device_(device), memory_(detail::gpu::IpcMemory::of(device)) {}

Device::Capacity Device::capacity() const { return device_->capacity(); }

void* Device::allocate(std::size_t bytes) const {
  return bytes == 0 ? nullptr : memory_->allocate(bytes);
}

void Device::deallocate(void* memory) const noexcept {
  if (memory != nullptr) memory_->free(static_cast<std::byte*>(memory));
}

Stream Device::make_stream() const { return device_->make_stream(); }
void Device::destroy(Stream stream) const noexcept { device_->destroy(stream); }

void Device::copy(Stream stream, const void* from, void* to, std::size_t bytes) const {
  if (bytes == 0) return;
  device_->copy(stream, static_cast<const std::byte*>(from), static_cast<std::byte*>(to), bytes);
}

void Device::fill(Stream stream, void* to, std::byte value, std::size_t bytes) const {
  if (bytes != 0) device_->fill(stream, static_cast<std::byte*>(to), value, bytes);
}

void Device::synchronize(Stream stream) const {
  const detail::gpu::SharedEvent end(device_->make_event(),
                                     [&](auto* event) { device_->destroy(event); });
  device_->record(stream, end.get());
  detail::gpu::poll_interruptibly([&] { return device_->has_passed(end.get()); });
}

Communicator::Communicator(const shoal::Communicator& host, int device, const Options& options)
    : Communicator(host, detail::gpu::open_device(device), options) {}

Communicator::Communicator(const shoal::Communicator& host,
                           const std::shared_ptr<detail::gpu::DeviceApi>& device,
                           const Options& options)
    : queue_(CallQueue::open(host, device, options)) {}

int Communicator::rank() const { return queue_->resources().rank; }
int Communicator::size() const { return queue_->resources().size; }

void Communicator::synchronize(Stream stream) const {
  detail::check_may_block();
  queue_->synchronize(stream);
}

void Communicator::set_timeout(std::chrono::duration<double> timeout) const {
  detail::gpu::CommResources& comm = queue_->resources();
  comm.control.set_timeout(timeout);
  comm.replies.set_timeout(timeout);
  comm.sync.set_timeout(timeout);
}

void Communicator::abort() const { queue_->abort("the communicator"); }
std::exception_ptr Communicator::error() const { return queue_->resources().error(); }

void StreamCalls::run(const Call& call) const { queue_->run({&call, 1}, stream_); }
void StreamCalls::run(const Batch& batch) const { queue_->run(batch.calls(), stream_); }

Work AsyncCalls::run(const Call& call) const { return start({&call, 1}); }
Work AsyncCalls::run(const Batch& batch) const { return start(batch.calls()); }

Work AsyncCalls::start(std::span<const Call> calls) const {
  Work work;
  work.queue_ = queue_;
  work.task_ = queue_->start(calls, stream_);
  return work;
}

bool Work::test() const {
  return !task_ || (queue_->has_ended(*task_) && queue_->has_passed(task_->end.get()));
}

void Work::wait(Stream stream) const {
  if (task_) queue_->join(*task_, stream);
}

bool Work::wait_for(Stream stream, std::chrono::duration<double> limit) const {
  if (task_ && !queue_->wait(*task_, deadline_after(limit))) return false;
  wait(stream);
  return true;
}

void Work::synchronize() const {
  if (!task_) return;
  detail::check_may_block();
  queue_->wait(*task_);
  queue_->synchronize(task_->end.get());
}

void Work::then(const std::function<void(std::exception_ptr)>& callback) const {
  if (!task_) return detail::run_completion(callback, nullptr);
  // The callback may destroy this object.
  const Work self = *this;
  self.queue_->add_callback(*self.task_, callback);
}

}  // namespace shoal::cuda
