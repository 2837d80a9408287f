#include "call_order.hpp"

#include <algorithm>

namespace shoal::pytorch::sequencer {
namespace {

using namespace std::chrono_literals;
using Awaits = Attachment::Awaits;

constexpr auto p2p_grace = 2s;  // As `collective_grace`, for the future of a send or receive.
constexpr auto shutdown_grace = 3s;
// Both bound the memory of a callback that attaches another, to listen for messages without end.
constexpr std::size_t max_depth = 64;
constexpr std::size_t max_overtaking_p2p = 1 << 16;

template <class Id, class Callbacks>
CallbackPointer first_before(const std::map<Id, Callbacks>& index, const Id& id,
                             const OrderKey& key) {
  const auto found = index.find(id);
  if (found == index.end()) return nullptr;
  const CallbackPointer& first = *found->second.begin();
  return first->end < key ? first : nullptr;
}

template <class Id, class Callbacks>
void erase_from(std::map<Id, Callbacks>& index, const Id& id, const CallbackPointer& callback) {
  const auto found = index.find(id);
  if (found != index.end() && found->second.erase(callback) != 0 && found->second.empty()) {
    index.erase(found);
  }
}

}  // namespace

void CallOrder::add(const CallbackPointer& callback, OrderedCallback* running,
                    bool has_queued_calls) {
  callback->end = next_key(running);
  if (running != nullptr && running->is_overtaken) mark_overtaken(*callback);
  const bool is_alone = open_.size() == 1 && !has_queued_calls;
  if (callback->end.size() > max_depth && (is_alone || callback->is_overtaken)) {
    callback->end = {keys_used_++};
  }
  callback->end.push_back(UINT64_MAX);
  const std::vector<GroupId>& groups = callback->groups;
  if (!groups.empty()) callback->first_group = groups.front();
  for (const bool is_p2p : {false, true}) {
    const bool may_wait =
        callback->awaits == Awaits::collectives || (callback->awaits == Awaits::p2p && !is_p2p);
    if (may_wait && calling_codes_.contains({callback->code, is_p2p})) {
      by_calls_[{callback->thread, is_p2p}].insert(callback);
    }
  }
  open_.insert(callback);
  by_thread_[callback->thread].insert(callback);
  for (const GroupId group : groups) by_group_[group].insert(callback);
}

void CallOrder::become_due(const CallbackPointer& callback) {
  if (!callback->is_open) return;
  callback->is_due = true;
  by_thread_[callback->thread].insert(callback);
}

void CallOrder::remove(const CallbackPointer& callback) {
  if (!std::exchange(callback->is_open, false)) return;
  open_.erase(callback);
  erase_from(by_thread_, callback->thread, callback);
  for (const bool is_p2p : {false, true}) {
    erase_from(by_calls_, {callback->thread, is_p2p}, callback);
  }
  for (const GroupId group : callback->groups) erase_from(by_group_, group, callback);
  if (callback->is_overtaken && --overtaken_ == 0) last_started_.clear();
  last_progress = Clock::now();
}

void CallOrder::mark_overtaken(OrderedCallback& callback) {
  if (!std::exchange(callback.is_overtaken, true)) ++overtaken_;
}

CallbackPointer CallOrder::first_on_group(GroupId group, const OrderKey& key) const {
  return first_before(by_group_, group, key);
}

bool CallOrder::must_wait(const OrderKey& key, const QueuedCall& call) {
  const Sequence& sequence = call.sequence;
  if (!sequence.is_p2p() && first_on_group(sequence.group, key)) return true;
  if (call.is_shutdown) return delays_shutdown(key, call);
  return first_before(by_calls_, {call.thread, sequence.is_p2p()}, key) ||
         is_behind_callback(key, call);
}

// Whether `call` still has to wait for a callback of its own thread.
bool CallOrder::is_behind_callback(const OrderKey& key, const QueuedCall& call) {
  while (const CallbackPointer first = first_before(by_thread_, call.thread, key)) {
    if (first->is_due) return true;
    if (first->awaits == Awaits::unknown) {
      // No earlier callback is left that could complete its future.
      remove(first);
      continue;
    }
    const Clock::duration grace =
        std::min<Clock::duration>(first->awaits == Awaits::p2p ? p2p_grace : collective_grace,
                                  std::min<std::chrono::milliseconds>(call.timeout, 1h) / 2);
    const std::tuple kind(first->code, first->thread, first->first_group);
    if (!once_overtaken_.contains(kind) && Clock::now() - call.since < grace) return true;
    once_overtaken_.insert(kind);
    mark_overtaken(*first);
    erase_from(by_thread_, first->thread, first);
  }
  return false;
}

// A callback of another group's future might use the group that is being destroyed. But it might
// also depend on a peer that is blocked in that group, and that only the shutdown will release.
bool CallOrder::delays_shutdown(const OrderKey& key, const QueuedCall& call) {
  bool delays = false;
  for (const CallbackPointer& each : open_) {
    if (each->thread != call.thread || key < each->end) continue;
    if (each->awaits != Awaits::collectives && !each->is_due) continue;
    if (!each->delays_shutdown_since) each->delays_shutdown_since = Clock::now();
    delays |= Clock::now() - *each->delays_shutdown_since < shutdown_grace;
  }
  return delays;
}

void CallOrder::note_start(const OrderKey& key, const QueuedCall& call) {
  if (overtaken_ == 0) return;
  if (call.sequence.is_p2p() && last_started_.size() >= max_overtaking_p2p) return;
  OrderKey& last = last_started_[{call.thread, call.sequence}];
  last = std::max(last, key);
}

bool CallOrder::comes_too_late(const OrderedCallback& running, const Sequence& sequence,
                               const OrderKey& key) const {
  if (!running.is_overtaken) return false;
  // Such p2p calls reply to messages, so their order is the one in which the messages arrive.
  if (sequence.is_p2p() && running.awaits == Awaits::p2p) return false;
  const auto last = last_started_.find({running.thread, sequence});
  return last != last_started_.end() && key < last->second;
}

}  // namespace shoal::pytorch::sequencer
