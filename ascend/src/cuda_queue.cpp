#include "cuda_queue.hpp"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>

namespace shoal::ascend {
namespace {

// One for all, so that a thread can wait at once for any milestones and for its queue's abort.
struct Monitor {
  std::mutex mutex;
  std::condition_variable changed;
};
Monitor& monitor() {
  static Monitor& only = *new Monitor;
  return only;
}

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

}  // namespace

bool Milestone::wait_for(Seconds limit) const {
  constexpr Seconds ever{1e9};
  std::unique_lock lock(monitor().mutex);
  const auto is_reached = [&] { return outcome().has_value(); };
  if (!monitor().changed.wait_for(lock, std::min(limit, ever), is_reached)) return false;
  if (outcome()->error) std::rethrow_exception(outcome()->error);
  return true;
}

Seconds Milestone::since(const Mark& earlier) const {
  const std::lock_guard lock(monitor().mutex);
  return outcome()->time - of(earlier)->outcome()->time;
}

void Milestone::reach(const std::exception_ptr& error) {
  const std::lock_guard lock(monitor().mutex);
  outcome_ = {error, Clock::now()};
  monitor().changed.notify_all();
}

void Milestone::follow(std::shared_ptr<const Milestone> other) {
  const std::lock_guard lock(monitor().mutex);
  if (other->waits_for(*this)) {
    const Error ring(ErrorCode::timeout,
                     "the stream would wait for ever: its events form a ring, in which each is "
                     "recorded after a wait for the next.");
    outcome_ = {std::make_exception_ptr(ring), Clock::now()};
  } else {
    leader_ = std::move(other);
  }
  monitor().changed.notify_all();
}

void Milestone::come_after(const Milestones& earlier) {
  const std::lock_guard lock(monitor().mutex);
  earlier_.assign(earlier.begin(), earlier.end());
}

bool Milestone::waits_for(const Milestone& other) const {
  std::set<const Milestone*> seen;
  for (Milestones left{shared_from_this()}; !left.empty();) {
    const std::shared_ptr<const Milestone> next = std::move(left.back());
    left.pop_back();
    if (next.get() == &other) return true;
    if (!next || next->outcome() || !seen.insert(next.get()).second) continue;
    left.push_back(next->leader_);
    for (const auto& earlier : next->earlier_) left.push_back(earlier.lock());
  }
  return false;
}

// While it has no items, its stream is idle.
struct CudaQueue::Feeder {
  explicit Feeder(const cuda::Device& device) : device(device), stream(device.make_stream()) {}
  Feeder(const Feeder&) = delete;
  ~Feeder() { device.destroy(stream); }

  void push(Item item);
  void serve();
  void take_first(std::unique_lock<std::mutex>& lock);
  void finish_on_gpu();

  const cuda::Device device;
  cuda::Stream stream;
  std::set<std::shared_ptr<const cuda::Communicator>> in_use;  // Only its thread touches this.

  std::deque<Item> items;  // The first is under way.
  // The last end among the items, and what later ones wait for.
  std::vector<std::weak_ptr<const Milestone>> awaited;
  std::exception_ptr error;
  bool is_closed = false;
};

void CudaQueue::Feeder::push(Item item) {
  if (items.empty()) awaited.clear();
  awaited.insert(awaited.end(), item.after.begin(), item.after.end());
  if (item.end) item.end->earlier_ = std::exchange(awaited, {item.end});
  items.push_back(std::move(item));
  monitor().changed.notify_all();
}

void CudaQueue::Feeder::serve() {
  pthread_setname_np(pthread_self(), "shoal-stream");
  // The program's signals are not for us.
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);

  std::unique_lock lock(monitor().mutex);
  for (;;) {
    monitor().changed.wait(lock, [&] { return is_closed || !items.empty(); });
    if (items.empty()) return;
    take_first(lock);
  }
}

void CudaQueue::Feeder::take_first(std::unique_lock<std::mutex>& lock) {
  Item& item = items.front();
  for (const auto& earlier : item.after) {
    monitor().changed.wait(lock, [&] { return error || earlier->outcome(); });
    if (!error) error = earlier->outcome()->error;
  }
  std::exception_ptr failure = error;
  lock.unlock();
  if (item.work && !failure) failure = failure_of([&] { item.work(stream); });
  if (item.communicator && failure) failure_of([&] { item.communicator->abort(); });

  lock.lock();
  if (item.communicator) in_use.insert(std::move(item.communicator));
  if (items.size() == 1 || (item.end && !item.work)) {
    lock.unlock();
    const std::exception_ptr later = failure_of([&] { finish_on_gpu(); });
    if (!failure) failure = later;
    lock.lock();
  }
  if (!error) error = failure;
  if (item.end) item.end->outcome_ = {error, Clock::now()};
  items.pop_front();
  monitor().changed.notify_all();
}

// A rank may have died after a call was enqueued.
void CudaQueue::Feeder::finish_on_gpu() {
  const auto used = std::exchange(in_use, {});
  for (const auto& communicator : used) communicator->synchronize(stream);
  device.synchronize(stream);
}

CudaQueue::CudaQueue(const cuda::Device& device, int gpu, GpuMemory& memory)
    : gpu(gpu),
      memory_(memory),
      feeder_(std::make_shared<Feeder>(device)),
      thread_(&Feeder::serve, feeder_) {}

CudaQueue::~CudaQueue() {
  std::unique_lock lock(monitor().mutex);
  feeder_->is_closed = true;
  const bool is_idle = feeder_->items.empty();
  monitor().changed.notify_all();
  lock.unlock();
  is_idle ? thread_.join() : thread_.detach();
}

void CudaQueue::add(Item item) {
  const std::lock_guard lock(monitor().mutex);
  feeder_->push(std::move(item));
}

void CudaQueue::copy(void* to, const void* from, std::size_t bytes) {
  const bool on_host = memory_.owner_of(to) == nullptr || memory_.owner_of(from) == nullptr;
  const bool within_host = memory_.owner_of(to) == nullptr && memory_.owner_of(from) == nullptr;
  add({[=, device = feeder_->device](cuda::Stream stream) {
    // CUDA may read memory that is not pinned at once, and not in the stream's order.
    if (on_host) device.synchronize(stream);
    within_host ? void(std::memmove(to, from, bytes)) : device.copy(stream, from, to, bytes);
  }});
}

void CudaQueue::fill(void* to, int value, std::size_t bytes) {
  const bool on_host = memory_.owner_of(to) == nullptr;
  add({[=, device = feeder_->device](cuda::Stream stream) {
    if (!on_host) return device.fill(stream, to, static_cast<std::byte>(value), bytes);
    device.synchronize(stream);
    std::memset(to, value, bytes);
  }});
}

void CudaQueue::saturate(Output /*floats*/) {
  throw Error(ErrorCode::unsupported, "a GPU cannot saturate.");
}

std::shared_ptr<const Mark> CudaQueue::record(bool timed) {
  const std::lock_guard lock(monitor().mutex);
  const std::deque<Item>& items = feeder_->items;
  // Polling must not make the queue grow.
  if (!timed && !items.empty() && items.back().end && !items.back().work) return items.back().end;
  auto end = std::make_shared<Milestone>();
  if (items.empty()) {
    end->outcome_ = {feeder_->error, Clock::now()};
  } else {
    feeder_->push({.end = end});
  }
  return end;
}

void CudaQueue::abort() {
  std::vector<std::shared_ptr<const cuda::Communicator>> waiting;
  std::unique_lock lock(monitor().mutex);
  if (feeder_->items.empty()) return;
  if (!feeder_->error) {
    feeder_->error = std::make_exception_ptr(Error(ErrorCode::aborted, "the stream was aborted."));
  }
  for (const Item& item : feeder_->items) {
    if (item.communicator) waiting.push_back(item.communicator);
  }
  monitor().changed.notify_all();
  lock.unlock();
  for (const auto& communicator : waiting) communicator->abort();
  // Whoever waits for the queue or its marks gets the error too.
  failure_of([&] { wait_for(Seconds::max()); });
}

}  // namespace shoal::ascend
