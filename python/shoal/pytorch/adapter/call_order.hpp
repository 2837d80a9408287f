// The sequencer's rules: which pending callbacks a queued call must wait for.
//
// A callback's future may depend on a call that queues behind the callback, as when a peer answers
// a receive only after that call. So calls overtake a callback whose future stays pending for
// seconds, with two exceptions:
// - No collective overtakes a callback whose future waits for a collective of the same group.
// - No call overtakes a callback that is known to make calls of its kind (collective or p2p),
//   unless both the call and the callback's future are p2p.
// If an overtaken callback then makes a call that should have come first, that call's group fails.
#pragma once

#include <atomic>
#include <map>
#include <set>
#include <thread>
#include <tuple>

#include "sequencer.hpp"
#include "support/clock.hpp"

namespace shoal::pytorch::sequencer {

// How long a collective's future may stay pending before calls overtake its callback.
inline constexpr std::chrono::seconds collective_grace(5);

// A place in the order, compared lexically. The keys of a callback's calls extend the callback's.
using OrderKey = std::vector<std::uint64_t>;

struct OrderedCallback : Attachment {
  explicit OrderedCallback(Attachment attachment) : Attachment(std::move(attachment)) {}

  OrderKey next_key() {
    OrderKey key = end;
    key.back() = keys_used++;
    return key;
  }

  std::thread::id thread;  // Whose order it is in. A nested callback inherits the outer one's.
  OrderKey end;            // Sorts after all the calls that it makes.
  std::uint64_t keys_used = 0;
  GroupId first_group = 0;
  bool is_open = true;        // It still holds its place.
  bool is_due = false;        // Its future's calls have ended, so nothing may overtake it now.
  bool is_overtaken = false;  // Also set if a callback that it is nested in was overtaken.
  std::function<void()> body;
  std::optional<Clock::time_point> delays_shutdown_since;
  Clock::time_point started = Clock::time_point::max();
  std::atomic<Clock::time_point> last_seen_in_shoal = Clock::time_point::max();
};

struct QueuedCall : Submission {
  std::thread::id thread;
  Clock::time_point since;
};

// The open callbacks, indexed by what they hold up. The sequencer's lock guards it.
// A parameter named `running` is the callback that the calling thread is running, or null.
class CallOrder {
 public:
  OrderKey next_key(OrderedCallback* running) {
    return running != nullptr ? running->next_key() : OrderKey{keys_used_++};
  }
  void add(const CallbackPointer& callback, OrderedCallback* running, bool has_queued_calls);
  void become_due(const CallbackPointer& callback);
  void remove(const CallbackPointer& callback);
  void note_call(std::int64_t code, bool is_p2p) { calling_codes_.emplace(code, is_p2p); }

  bool empty() const { return open_.empty(); }
  bool is_first(const CallbackPointer& callback) const { return *open_.begin() == callback; }
  // Returns the first callback before `key` that waits for a collective of `group`, or null.
  CallbackPointer first_on_group(GroupId group, const OrderKey& key) const;

  // Also overtakes the callbacks for which `call` has waited long enough.
  bool must_wait(const OrderKey& key, const QueuedCall& call);
  void note_start(const OrderKey& key, const QueuedCall& call);
  // Whether a later call of `sequence` has started already, having overtaken `running`.
  bool comes_too_late(const OrderedCallback& running, const Sequence& sequence,
                      const OrderKey& key) const;

  Clock::time_point last_progress;  // When a callback or an `OrderedLock` last ended.

 private:
  struct ByKey {
    bool operator()(const CallbackPointer& a, const CallbackPointer& b) const {
      return a->end < b->end;
    }
  };
  using Callbacks = std::set<CallbackPointer, ByKey>;

  void mark_overtaken(OrderedCallback& callback);
  bool is_behind_callback(const OrderKey& key, const QueuedCall& call);
  bool delays_shutdown(const OrderKey& key, const QueuedCall& call);

  std::uint64_t keys_used_ = 0;
  Callbacks open_;
  std::map<std::thread::id, Callbacks> by_thread_;  // Omits those that calls may overtake.
  // Those known to make p2p calls (true) or collectives, which no call of that kind overtakes.
  std::map<std::pair<std::thread::id, bool>, Callbacks> by_calls_;
  std::map<GroupId, Callbacks> by_group_;
  std::set<std::pair<std::int64_t, bool>> calling_codes_;
  // By code, thread and first group. Calls do not wait for such a callback's future again.
  std::set<std::tuple<std::int64_t, std::thread::id, GroupId>> once_overtaken_;
  std::size_t overtaken_ = 0;  // Counts open, overtaken callbacks. Only they need `last_started_`.
  std::map<std::pair<std::thread::id, Sequence>, OrderKey> last_started_;
};

}  // namespace shoal::pytorch::sequencer
