#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "backend.hpp"
#include "errors.hpp"

namespace shoal::ascend {

struct Device {
  Device(int id, Backend& backend) : id(id), backend(backend) {}

  const int id;
  Backend& backend;
  std::atomic<bool> saturates{false};
};

// The least run of addresses that holds some buffers.
struct Extent {
  Extent() = default;
  Extent(const void* data, std::size_t bytes) {
    if (bytes == 0) return;
    begin = reinterpret_cast<std::uintptr_t>(data);
    end = begin + bytes;
  }
  Extent& operator|=(Extent other) {
    begin = std::min(begin, other.begin);
    end = std::max(end, other.end);
    return *this;
  }
  bool overlaps(Extent other) const { return begin < other.end && other.begin < end; }

  std::uintptr_t begin = UINTPTR_MAX;
  std::uintptr_t end = 0;
};

// An ACL stream: a backend's queue, which it replaces after a failure. Any thread may use it.
class AclStream {
 public:
  static constexpr std::string_view kind = "stream";

  // `context` is the handle of the context with which it ends.
  static std::shared_ptr<AclStream> make(std::shared_ptr<Device> device, const void* context);
  // Those that were destroyed too, until their work has ended.
  static std::vector<std::shared_ptr<AclStream>> all();
  // For a null handle, the current device's default stream, or null if there is no such device.
  static std::shared_ptr<AclStream> find(aclrtStream handle);
  static std::shared_ptr<AclStream> get(aclrtStream handle);

  AclStream(std::shared_ptr<Device> device, const void* context);

  // `action` takes the queue, and adds work that uses `buffers`, and `link` if it is a call.
  template <class Action>
  void add(Extent buffers, const Action& action, const Link* link = nullptr) {
    const std::lock_guard lock(mutex_);
    prepare_to_add(buffers);
    if (link != nullptr && std::find(links_.begin(), links_.end(), link) == links_.end()) {
      links_.push_back(link);
    }
    action(*queue_);
  }
  // False at the limit. Throws the error of its work.
  bool synchronize(Seconds limit = Seconds::max());
  // The present end, if unfinished work may use `memory`. Otherwise null.
  std::shared_ptr<const Mark> end_of_use(Extent memory);

  void stop_on_failure(bool stops) { stops_on_failure_ = stops; }
  // Whether the program has been told of a failure, which the stream will then put behind it.
  bool is_recovering() const { return has_reported_ && !stops_on_failure_; }

  // Whether it has been destroyed or closed, and no work is left.
  bool is_gone() { return closed_ && is_idle(); }

  // Of its last synchronisation. The program has then given up on its work.
  bool has_timed_out() const { return timed_out_; }
  // Whether it has, and there is still work, which may be `link`'s.
  bool has_given_up_on(const Link& link);

  // Blocks until the present work has ended, well or not, unless the program has given up on it.
  void finish();
  // Refuses further work, finishes, and aborts the rest.
  void close();

  const std::shared_ptr<Device> device;
  const void* const context;

 private:
  void prepare_to_add(Extent buffers);
  std::shared_ptr<Queue> queue();
  bool wait(Queue& queue, Seconds limit);
  bool is_idle();
  static void forget_finished();

  std::mutex mutex_;
  std::shared_ptr<Queue> queue_;
  // Of the work since the last synchronisation.
  Extent in_use_;
  std::vector<const Link*> links_;
  std::uint64_t additions_ = 0;
  std::atomic<std::uint64_t> synchronized_{0};  // That many additions are known to have ended.
  std::atomic<std::thread::id> last_user_;
  std::atomic<bool> timed_out_{false};
  std::atomic<bool> has_reported_{false};
  std::atomic<bool> stops_on_failure_{false};
  std::atomic<bool> closed_{false};
};

// Whether its work has ended, well or not.
template <class Waitable>
bool has_ended(Waitable& waitable) {
  try {
    return waitable.wait_for(Seconds(0));
  } catch (const Error&) {
    return true;
  }
}

}  // namespace shoal::ascend
