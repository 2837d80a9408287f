#include "acl/stream.hpp"

#include <utility>

namespace shoal::ascend {
namespace {

struct StreamList {
  std::mutex mutex;
  std::vector<std::shared_ptr<AclStream>> streams;
};

StreamList& stream_list() {
  static StreamList& list = *new StreamList;
  return list;
}

// A thread that adds work for several devices probably acts for several ranks.
thread_local int last_device_used = DeviceBackend::host;
thread_local bool uses_several_devices = false;
// After this long, the ranks' own progress threads have taken over.
constexpr Seconds max_polling{0.002};

}  // namespace

AclStream::AclStream(std::shared_ptr<AclDevice> device, const void* context)
    : device(std::move(device)),
      context(context),
      queue_(this->device->backend.make_queue(this->device->id)) {}

std::shared_ptr<AclStream> AclStream::make(std::shared_ptr<AclDevice> device, const void* context) {
  auto stream = std::make_shared<AclStream>(std::move(device), context);
  const std::lock_guard lock(stream_list().mutex);
  stream_list().streams.push_back(stream);
  return stream;
}

std::vector<std::shared_ptr<AclStream>> AclStream::all() {
  const std::lock_guard lock(stream_list().mutex);
  return stream_list().streams;
}

void AclStream::prepare_to_add(AddressRange buffers) {
  if (closed_) {
    refuse(codes::unusable,
           "the stream ended when its context was destroyed, or its device reset.");
  }
  // Work that another thread added after the failure is skipped, and must still be reported.
  if (is_recovering() && has_ended(queue_->end())) {
    queue_ = device->backend.make_queue(device->id);
    has_reported_ = false;
  }
  // The program has given up only on work that is still there.
  if (timed_out_ && has_ended(queue_->end())) timed_out_ = false;
  if (synchronized_.load(std::memory_order_acquire) == additions_++) {
    in_use_ = {};
    comms_.clear();
  }
  in_use_ |= buffers;
  last_user_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  const int before = std::exchange(last_device_used, device->id);
  if (before != device->id && before != DeviceBackend::host) uses_several_devices = true;
}

Event AclStream::end() {
  const std::lock_guard lock(mutex_);
  return queue_->end();
}

bool AclStream::synchronize(Seconds limit) {
  std::unique_lock lock(mutex_);
  const Event event = queue_->end();
  const std::uint64_t additions = additions_;
  lock.unlock();
  try {
    const bool ended = wait(event, limit);
    timed_out_.store(!ended, std::memory_order_relaxed);
    if (ended) synchronized_.store(additions, std::memory_order_release);
    return ended;
  } catch (const Error&) {
    lock.lock();
    if (additions == additions_) has_reported_ = true;
    throw;
  }
}

// Waiting progresses only this stream's rank. Other ranks of the same thread would stand still for
// a millisecond, until their progress threads woke, so this polls their streams too.
bool AclStream::wait(const Event& event, Seconds limit) {
  if (uses_several_devices && !event.test()) {
    std::vector<std::shared_ptr<AclStream>> others = all();
    std::erase_if(others, [&](const auto& each) {
      return each->device == device || each->last_user_ != std::this_thread::get_id();
    });
    uses_several_devices = !others.empty();
    const Clock::time_point start = Clock::now();
    while (!others.empty() && Clock::now() - start < std::min(limit, max_polling)) {
      std::erase_if(others, [](const auto& each) { return each->is_idle(); });
      if (event.test()) return true;
    }
    limit -= Clock::now() - start;
  }
  return wait_with_timeouts(event, limit);
}

Event AclStream::end_of_use(AddressRange memory) {
  const std::lock_guard lock(mutex_);
  if (synchronized_ == additions_ || !in_use_.overlaps(memory)) return {};
  return queue_->end();
}

bool AclStream::has_given_up_on(const CommBackend& comm) {
  if (!timed_out_ || is_idle()) return false;
  const std::lock_guard lock(mutex_);
  return std::find(comms_.begin(), comms_.end(), &comm) != comms_.end();
}

void AclStream::finish() {
  // An error is left for a synchronization, or the communicator, to report.
  if (!timed_out_) has_ended(end(), Seconds::max());
}

void AclStream::close() {
  closed_ = true;
  finish();
  std::unique_lock lock(mutex_);
  const std::shared_ptr<DeviceQueue> unfinished = has_ended(queue_->end()) ? nullptr : queue_;
  lock.unlock();
  if (unfinished) unfinished->abort();
  forget_finished();
}

void AclStream::forget_finished() {
  for (const std::shared_ptr<AclStream>& stream : all()) {
    if (!stream->is_gone()) continue;
    const std::lock_guard lock(stream_list().mutex);
    std::erase(stream_list().streams, stream);
  }
}

}  // namespace shoal::ascend
