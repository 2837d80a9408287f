// ACL's streams, and the devices that they belong to.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "backend/backend.hpp"
#include "errors.hpp"

namespace shoal::ascend {

struct AclDevice {
  AclDevice(int id, DeviceBackend& backend) : id(id), backend(backend) {}

  const int id;
  DeviceBackend& backend;
  std::atomic<bool> saturates{false};
};

// The smallest range of addresses that covers some buffers.
struct AddressRange {
  AddressRange() = default;
  AddressRange(const void* data, std::size_t bytes) {
    if (bytes == 0) return;
    begin = reinterpret_cast<std::uintptr_t>(data);
    end = begin + bytes;
  }
  AddressRange& operator|=(AddressRange other) {
    begin = std::min(begin, other.begin);
    end = std::max(end, other.end);
    return *this;
  }
  bool overlaps(AddressRange other) const { return begin < other.end && other.begin < end; }

  std::uintptr_t begin = UINTPTR_MAX;
  std::uintptr_t end = 0;
};

// An ACL stream. It replaces its queue to recover from a failure. Any thread may use it.
class AclStream {
 public:
  static constexpr std::string_view kind = "stream";

  // `context` is the handle of the context whose destruction closes the stream.
  static std::shared_ptr<AclStream> make(std::shared_ptr<AclDevice> device, const void* context);
  // All streams, including destroyed ones whose work has not ended.
  static std::vector<std::shared_ptr<AclStream>> all();

  AclStream(std::shared_ptr<AclDevice> device, const void* context);

  // Calls `action(queue)`, which adds work that uses `buffers`. A call also gives its communicator.
  template <class Action>
  void add(AddressRange buffers, const Action& action, const CommBackend* comm = nullptr) {
    const std::lock_guard lock(mutex_);
    prepare_to_add(buffers);
    if (comm != nullptr && std::ranges::count(comms_, comm) == 0) comms_.push_back(comm);
    action(*queue_);
  }
  // Returns false at the limit. Throws the error of the stream's work.
  bool synchronize(Seconds limit = Seconds::max());
  // An event after which the present work no longer uses `memory`.
  Event end_of_use(AddressRange memory);

  void stop_on_failure(bool stops) { stops_on_failure_ = stops; }
  // Whether a failure has been reported to the program, so that the stream will take new work.
  bool is_recovering() const { return has_reported_ && !stops_on_failure_; }

  // Whether it has been destroyed or closed, and no work is left.
  bool is_gone() { return closed_ && is_idle(); }

  // Whether its last synchronization timed out. The program has then given up on its work.
  bool has_timed_out() const { return timed_out_; }
  // Whether it has timed out, and still has work that may be a call of `comm`.
  bool has_given_up_on(const CommBackend& comm);

  // Blocks until the present work has ended, unless the program has given up on it.
  void finish();
  // Refuses further work, calls `finish`, and aborts what is left.
  void close();

  const std::shared_ptr<AclDevice> device;
  const void* const context;

 private:
  void prepare_to_add(AddressRange buffers);
  Event end();
  bool wait(const Event& event, Seconds limit);
  bool is_idle() { return has_ended(end()); }
  static void forget_finished();

  std::mutex mutex_;
  std::shared_ptr<DeviceQueue> queue_;
  // The buffers and communicators of the work since the last synchronization.
  AddressRange in_use_;
  std::vector<const CommBackend*> comms_;
  std::uint64_t additions_ = 0;
  std::atomic<std::uint64_t> synchronized_{0};  // That many additions are known to have ended.
  std::atomic<std::thread::id> last_user_;
  std::atomic<bool> timed_out_{false};
  std::atomic<bool> has_reported_{false};
  std::atomic<bool> stops_on_failure_{false};
  std::atomic<bool> closed_{false};
};

}  // namespace shoal::ascend
