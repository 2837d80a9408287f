// The public classes, which only pass calls on to a device or a member.
#include "cuda/member.hpp"
#include "engine/progress/callbacks.hpp"
#include "shoal/cuda.hpp"

namespace shoal::cuda {

using detail::gpu::Member;

Device::Device(int number) : Device(detail::gpu::open_device(number)) {}

Device::Device(const std::shared_ptr<detail::gpu::Device>& device)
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
                           const std::shared_ptr<detail::gpu::Device>& device,
                           const Options& options)
    : member_(Member::open(host, device, options)) {}

int Communicator::rank() const { return member_->site().rank; }
int Communicator::size() const { return member_->site().size; }

void Communicator::synchronize(Stream stream) const {
  detail::check_may_block();
  member_->synchronize(stream);
}

void Communicator::set_timeout(std::chrono::duration<double> timeout) const {
  detail::gpu::Site& site = member_->site();
  site.carrier.set_timeout(timeout);
  site.answers.set_timeout(timeout);
  site.board.set_timeout(timeout);
}

void Communicator::abort() const { member_->abort("the communicator"); }
std::exception_ptr Communicator::error() const { return member_->site().error(); }

void StreamCalls::run(const Call& call) const { member_->run({&call, 1}, stream_); }
void StreamCalls::run(const Batch& batch) const { member_->run(batch.calls(), stream_); }

Work AsyncCalls::run(const Call& call) const { return start({&call, 1}); }
Work AsyncCalls::run(const Batch& batch) const { return start(batch.calls()); }

Work AsyncCalls::start(std::span<const Call> calls) const {
  Work work;
  work.member_ = member_;
  work.task_ = member_->start(calls, stream_);
  return work;
}

bool Work::test() const {
  return !task_ || (member_->has_ended(*task_) && member_->has_passed(task_->end.get()));
}

void Work::wait(Stream stream) const {
  if (task_) member_->join(*task_, stream);
}

bool Work::wait_for(Stream stream, std::chrono::duration<double> limit) const {
  if (task_ && !member_->wait(*task_, deadline_after(limit))) return false;
  wait(stream);
  return true;
}

void Work::synchronize() const {
  if (!task_) return;
  detail::check_may_block();
  member_->wait(*task_);
  member_->synchronize(task_->end.get());
}

void Work::then(const std::function<void(std::exception_ptr)>& callback) const {
  if (!task_) return detail::run_completion(callback, nullptr);
  // The callback may destroy this object.
  const Work self = *this;
  self.member_->call_at_end(*self.task_, callback);
}

}  // namespace shoal::cuda
