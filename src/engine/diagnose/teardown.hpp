// Tells the job while this rank shrinks, finalizes or has been interrupted, so that peers which
// wait for it in any group need not wait out their timeout.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>

#include "support/clock.hpp"
#include "transport/shm/teardown.hpp"

namespace shoal::detail {

class Group;

// Any thread may use it.
class TeardownState {
 public:
  explicit TeardownState(SharedTeardown& shared) : shared_(shared) {}

  // Publishes a notice to the job for as long as it lives.
  class Notice {
   public:
    Notice(TeardownState& state, const Teardown& notice);
    Notice(const Notice&) = delete;
    Notice& operator=(const Notice&) = delete;
    ~Notice();

   private:
    TeardownState& state_;
    Teardown::Kind kind_;
    std::uint64_t number_;
  };

  // Publishes that the rank was interrupted, until its next call.
  void note_interrupt();
  void note_call() {
    if (is_interrupted_.load(std::memory_order_relaxed)) [[unlikely]]
      withdraw_interrupt();
  }
  // Publishes a `lacks_members` notice, with a new number in `count`, unless a teardown is under
  // way. One that `is_urgent` is not replaced for a moment by one that is not.
  void note_missing_members(Teardown notice, bool is_urgent);
  // A family is the subgroups of one parent that have the same ranks.
  void note_failure_in(std::uint64_t family);
  bool has_failed_in(std::uint64_t family);
  void count_inspection() { shared_.count_inspection(); }

  // The rank's open groups, by id. `find` gives null for any other.
  void add(std::uint64_t id, std::weak_ptr<Group> group);
  void remove(std::uint64_t id);
  std::shared_ptr<Group> find(std::uint64_t id);

  // Whether this rank has joined in the peer's shrink or interrupt, so that the notice is no error.
  bool has_followed(const Teardown& notice);

 private:
  std::uint64_t publish(const Teardown& notice);
  void withdraw_interrupt();

  SharedTeardown& shared_;
  std::atomic<bool> is_interrupted_{false};
  std::mutex mutex_;
  std::uint64_t notices_ = 0;  // Only the latest is published.
  std::uint64_t interrupted_at_ = 0;
  bool is_tearing_down_ = false;
  Clock::time_point urgent_until_;
  std::uint64_t failed_family_ = 0;  // The latest.
  int open_shrinks_ = 0;
  // The groups that its shrinks have made, or tried to make.
  std::set<std::uint64_t> shrunk_groups_;
  std::unordered_map<std::uint64_t, std::weak_ptr<Group>> groups_;
};

}  // namespace shoal::detail
