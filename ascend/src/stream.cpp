#include "stream.hpp"

#include "device.hpp"
#include "event.hpp"
#include "handles.hpp"
#include "memory.hpp"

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

// A thread that adds work for several devices probably plays several ranks.
thread_local int last_device_used = Backend::host;
thread_local bool uses_several_devices = false;
// By then, the ranks' own helpers have taken over.
constexpr Seconds longest_polling{0.002};

}  // namespace

AclStream::AclStream(std::shared_ptr<Device> device, const void* context)
    : device(std::move(device)),
      context(context),
      queue_(this->device->backend.make_queue(this->device->id)) {}

std::shared_ptr<AclStream> AclStream::make(std::shared_ptr<Device> device, const void* context) {
  auto stream = std::make_shared<AclStream>(std::move(device), context);
  const std::lock_guard lock(stream_list().mutex);
  stream_list().streams.push_back(stream);
  return stream;
}

std::vector<std::shared_ptr<AclStream>> AclStream::all() {
  const std::lock_guard lock(stream_list().mutex);
  return stream_list().streams;
}

std::shared_ptr<AclStream> AclStream::find(aclrtStream handle) {
  if (handle != nullptr) return Handles<AclStream>::get(handle);
  const std::shared_ptr<Context> context = Context::find_current();
  return context ? context->default_stream : nullptr;
}

std::shared_ptr<AclStream> AclStream::get(aclrtStream handle) {
  return handle != nullptr ? Handles<AclStream>::get(handle) : Context::current()->default_stream;
}

void AclStream::prepare_to_add(Extent buffers) {
  if (closed_) {
    refuse(Fault::unfit, "the stream ended when its context was destroyed, or its device reset.");
  }
  // Work that another thread added after the failure is skipped, and must still be reported.
  if (is_recovering() && has_ended(*queue_)) {
    queue_ = device->backend.make_queue(device->id);
    has_reported_ = false;
  }
  // The program has given up only on work that is still there.
  if (timed_out_ && has_ended(*queue_)) timed_out_ = false;
  if (synchronized_.load(std::memory_order_acquire) == additions_++) {
    in_use_ = {};
    links_.clear();
  }
  in_use_ |= buffers;
  last_user_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  const int before = std::exchange(last_device_used, device->id);
  if (before != device->id && before != Backend::host) uses_several_devices = true;
}

std::shared_ptr<Queue> AclStream::queue() {
  const std::lock_guard lock(mutex_);
  return queue_;
}

bool AclStream::synchronize(Seconds limit) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Queue> queue = queue_;
  const std::uint64_t additions = additions_;
  lock.unlock();
  try {
    const bool ended = wait(*queue, limit);
    timed_out_.store(!ended, std::memory_order_relaxed);
    if (ended) synchronized_.store(additions, std::memory_order_release);
    return ended;
  } catch (const Error&) {
    lock.lock();
    if (additions == additions_) has_reported_ = true;
    throw;
  }
}

// Waiting drives only this stream's rank. Others that the same thread plays would stand still for
// a millisecond, until their helpers woke.
bool AclStream::wait(Queue& queue, Seconds limit) {
  if (uses_several_devices && !queue.wait_for(Seconds(0))) {
    std::vector<std::shared_ptr<AclStream>> others = all();
    std::erase_if(others, [&](const auto& each) {
      return each->device == device || each->last_user_ != std::this_thread::get_id();
    });
    uses_several_devices = !others.empty();
    const Clock::time_point start = Clock::now();
    while (!others.empty() && Clock::now() - start < std::min(limit, longest_polling)) {
      std::erase_if(others, [](const auto& each) { return each->is_idle(); });
      if (queue.wait_for(Seconds(0))) return true;
    }
    limit -= Clock::now() - start;
  }
  return wait_in_turns(queue, limit);
}

bool AclStream::is_idle() { return has_ended(*queue()); }

std::shared_ptr<const Mark> AclStream::end_of_use(Extent memory) {
  const std::lock_guard lock(mutex_);
  if (synchronized_ == additions_ || !in_use_.overlaps(memory)) return nullptr;
  return queue_->record(false);
}

bool AclStream::has_given_up_on(const Link& link) {
  if (!timed_out_ || is_idle()) return false;
  const std::lock_guard lock(mutex_);
  return std::find(links_.begin(), links_.end(), &link) != links_.end();
}

void AclStream::finish() {
  if (timed_out_) return;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Mark> end = queue_->record(false);
  lock.unlock();
  try {
    wait_in_turns(*end, Seconds::max());
  } catch (const Error&) {
    // It is the synchronisation and the communicator that report it.
  }
}

void AclStream::close() {
  closed_ = true;
  finish();
  if (!is_idle()) queue()->abort();
  forget_finished();
}

void AclStream::forget_finished() {
  for (const std::shared_ptr<AclStream>& stream : all()) {
    if (!stream->is_gone()) continue;
    const std::lock_guard lock(stream_list().mutex);
    std::erase(stream_list().streams, stream);
  }
}

namespace {

void create_stream(aclrtStream* handle) {
  require(handle, "stream");
  const std::shared_ptr<Context> context = Context::current();
  *handle = Handles<AclStream>::add(AclStream::make(context->device, context->handle));
}

}  // namespace
}  // namespace shoal::ascend

using namespace shoal::ascend;

aclError aclrtCreateStream(aclrtStream* stream) {
  return acl_call(__func__, [&] { create_stream(stream); });
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t /*priority*/,
                                     uint32_t /*flag*/) {
  return acl_call(__func__, [&] { create_stream(stream); });
}

aclError aclrtDestroyStream(aclrtStream stream) {
  return acl_call(__func__, [&] {
    Handles<AclStream>::remove(stream)->close();
    release_freed_memory();
  });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return acl_call(__func__, [&] {
    AclStream::get(stream)->synchronize();
    release_freed_memory();
  });
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout) {
  return acl_call(__func__, [&] {
    if (timeout < -1) {
      refuse(Fault::invalid, "the timeout is {} ms. Give 0 or more, or -1 for none.", timeout);
    }
    const Seconds limit = timeout == -1 ? Seconds::max() : Seconds(timeout / 1e3);
    if (!AclStream::get(stream)->synchronize(limit)) {
      refuse(Fault::timeout,
             "timed out after {} ms. The work goes on until the stream is destroyed; "
             "`shoal status` shows who waits for whom.",
             timeout);
    }
    release_freed_memory();
  });
}

aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode) {
  return acl_call(__func__, [&] {
    if (mode > ACL_STOP_ON_FAILURE) {
      refuse(Fault::invalid, "{} is not a valid failure mode: 0 continues, and 1 stops.", mode);
    }
    AclStream::get(stream)->stop_on_failure(mode == ACL_STOP_ON_FAILURE);
  });
}
