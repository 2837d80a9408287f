#include "sequencer.hpp"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "call_order.hpp"
#include "completion_pool.hpp"
#include "errors.hpp"
#include "process_local.hpp"
#include "support/thread.hpp"

namespace shoal::pytorch::sequencer {
namespace {

using namespace std::chrono_literals;
using Awaits = Attachment::Awaits;

constexpr auto inspection_period = 25ms;

// Holds one group's collectives, or one thread's sends and receives in a group.
struct SubmissionQueue {
  std::map<OrderKey, QueuedCall> calls;
  bool is_reserved = false;
};

thread_local OrderedCallback* running = nullptr;
thread_local std::optional<std::int64_t> inline_code;
std::atomic<bool> is_active = false;

template <class... Words>
std::exception_ptr abort_for(const Submission& call, ErrorCode code, const Words&... words) {
  const Error error(code, c10::str(call.name, " on \"", call.comms.host.name(), "\": ", words...));
  // Other calls learn only of the abort, and a callback's error may never be read.
  std::fprintf(stderr, "shoal: %s\n", error.what());
  call.comms.abort();
  return std::make_exception_ptr(error);
}

class Sequencer {
 public:
  // A forked child makes a new one, and must forget its parent's callbacks.
  Sequencer() {
    is_active = false;
    running = nullptr;
  }

  void submit(Submission submission) {
    const LockedUpdate update(*this);
    const std::thread::id thread = current_thread();
    const Sequence sequence = submission.sequence;
    OrderKey key = order_.next_key(running);
    if (running != nullptr) {
      running->last_seen_in_shoal = Clock::now();
      if (order_.comes_too_late(*running, sequence, key)) {
        submission.start(abort_for(submission, ErrorCode::mismatch,
                                   "a future's callback made this call after later calls had "
                                   "overtaken it, since the future was pending for seconds. Wait "
                                   "for the future first, or give the callback its own group."),
                         false);
        return;
      }
    }
    just_submitted_ = key;
    queues_[{sequence.group, sequence.is_p2p() ? thread : std::thread::id()}].calls.emplace(
        std::move(key), QueuedCall{std::move(submission), thread, Clock::now()});
  }

  void release(GroupId group) {
    const LockedUpdate update(*this);
    queues_[{group, {}}].is_reserved = false;
    order_.last_progress = Clock::now();
  }

  CallbackPointer attach(Attachment attachment) {
    auto callback = std::make_shared<OrderedCallback>(std::move(attachment));
    const LockedUpdate update(*this);
    callback->thread = current_thread();
    order_.add(callback, running, !queues_.empty());
    if (callback->awaits != Awaits::unknown) by_future_[callback->future].push_back(callback);
    return callback;
  }

  void note_call(std::int64_t code, bool is_p2p) {
    const std::lock_guard lock(mutex_);
    order_.note_call(code, is_p2p);
  }

  void mark_due(const CallbackPointer& callback) {
    const std::lock_guard lock(due_mutex_);
    newly_due_.push_back(callback);
  }

  void run(const CallbackPointer& callback, std::function<void()> body) {
    std::optional<LockedUpdate> update(std::in_place, *this);
    if (callback->awaits == Awaits::unknown &&
        !(callback->is_open && running != nullptr && running->end < callback->end)) {
      // The program completed the future later than the callback's place, so its calls go here.
      order_.remove(callback);
      update.reset();
      return body();
    }
    callback->body = std::move(body);
    order_.become_due(callback);
    const auto siblings = by_future_.find(callback->future);
    if (callback->awaits != Awaits::unknown && siblings->second.front() != callback) return;
    // Its calls may wait for earlier callbacks, which this thread may have yet to run or finish.
    if (running != nullptr || !order_.is_first(callback)) return post(callback);
    update.reset();
    execute(callback);
  }

  void close() {
    const LockedUpdate update(*this);
    is_closed_ = true;
  }

 private:
  // Holds the lock during a change, and then starts the calls that no longer have to wait.
  class LockedUpdate {
   public:
    explicit LockedUpdate(Sequencer& owner) : owner_(owner), lock_(owner.mutex_) {
      is_active = true;
    }
    LockedUpdate(const LockedUpdate&) = delete;
    LockedUpdate& operator=(const LockedUpdate&) = delete;
    // NOLINTNEXTLINE(bugprone-exception-escape): it only allocates a few nodes.
    ~LockedUpdate() {
      if (!owner_.is_closed_) owner_.start_calls(started_);
      is_active = !owner_.is_closed_ && !(owner_.order_.empty() && owner_.queues_.empty());
    }

   private:
    Sequencer& owner_;
    std::vector<QueuedCall> started_;  // Outlives the lock, as it may destroy a communicator.
    const std::lock_guard<std::mutex> lock_;
  };

  static std::thread::id current_thread() {
    return running != nullptr ? running->thread : std::this_thread::get_id();
  }

  void post(const CallbackPointer& callback) {
    completion_pool::post([this, callback] { execute(callback); });
  }

  void execute(const CallbackPointer& callback) {
    std::function<void()> body;
    {
      const std::lock_guard lock(mutex_);
      body = std::exchange(callback->body, nullptr);
      callback->last_seen_in_shoal = callback->started = Clock::now();
    }
    running = callback.get();
    const auto finish = c10::make_scope_exit([&] {
      running = nullptr;
      const LockedUpdate update(*this);
      order_.remove(callback);
      if (callback->awaits == Awaits::unknown) return;
      const auto siblings = by_future_.find(callback->future);
      siblings->second.pop_front();
      if (siblings->second.empty()) return static_cast<void>(by_future_.erase(siblings));
      if (siblings->second.front()->body) post(siblings->second.front());
    });
    body();
  }

  void start_calls(std::vector<QueuedCall>& started) {
    std::unique_lock due_lock(due_mutex_);
    for (const CallbackPointer& callback : std::exchange(newly_due_, {}))
      order_.become_due(callback);
    due_lock.unlock();
    for (auto& [id, queue] : queues_) {
      while (!queue.is_reserved && !queue.calls.empty()) {
        auto& [key, call] = *queue.calls.begin();
        if (order_.must_wait(key, call)) break;
        order_.note_start(key, call);
        queue.is_reserved = call.start(nullptr, key != just_submitted_);
        started.push_back(std::move(call));
        queue.calls.erase(queue.calls.begin());
      }
      if (!queue.calls.empty()) start_monitor();
    }
    just_submitted_.clear();
    std::erase_if(queues_,
                  [](auto& each) { return each.second.calls.empty() && !each.second.is_reserved; });
  }

  void start_monitor() try {
    if (has_monitor_) return;
    start_thread("shoal-sequencer", [this] { monitor(); }).detach();
    has_monitor_ = true;
  } catch (const Error&) {
    // The next change tries again.
  }

  // Applies the grace periods and timeouts. The thread ends once no call has queued for a second.
  void monitor() {
    for (Clock::time_point last_needed = Clock::now();;) {
      std::this_thread::sleep_for(inspection_period);
      std::vector<std::map<OrderKey, QueuedCall>> failed;
      const LockedUpdate update(*this);
      if (!queues_.empty()) last_needed = Clock::now();
      if (is_closed_ || Clock::now() - last_needed > 1s) {
        has_monitor_ = false;
        return;
      }
      for (auto& [id, queue] : queues_) {
        if (queue.calls.empty() || queue.is_reserved) continue;
        admit_delegated_calls(id.first, queue);
        if (const std::exception_ptr error = error_for(queue.calls.begin()->second)) {
          for (auto& [key, call] : queue.calls) call.start(error, true);
          failed.push_back(std::exchange(queue.calls, {}));
        }
      }
    }
  }

  // A callback that has long been blocked outside Shoal may be waiting for another thread to make
  // its calls. Such calls move to the callback's place.
  void admit_delegated_calls(GroupId group, SubmissionQueue& queue) {
    const CallbackPointer first = order_.first_on_group(group, queue.calls.begin()->first);
    if (!first || first->last_seen_in_shoal.load() > Clock::now() - collective_grace) return;
    for (auto next = queue.calls.begin(); next != queue.calls.end();) {
      const auto each = next++;
      const QueuedCall& call = each->second;
      if (call.sequence.is_p2p()) return;
      if (call.thread == first->thread || call.since < first->started) continue;
      auto node = queue.calls.extract(each);
      node.key() = first->next_key();
      queue.calls.insert(std::move(node));
    }
  }

  std::exception_ptr error_for(const QueuedCall& call) const {
    if (std::exception_ptr error = call.comms.error()) return error;
    // The extra second lets a stalled call ahead of it time out first, and name the absent ranks.
    const auto waited = std::chrono::duration_cast<std::chrono::milliseconds>(
        Clock::now() - std::max(call.since, order_.last_progress) - 1s);
    if (call.sequence.is_p2p() || waited < call.timeout) return nullptr;
    return abort_for(call, ErrorCode::timeout, "it timed out after ",
                     std::chrono::duration<double>(call.timeout).count(),
                     " s behind an earlier future's callback, which has not returned.");
  }

  std::mutex mutex_;
  CallOrder order_;
  // The callbacks of one future run one after another.
  std::map<const void*, std::deque<CallbackPointer>> by_future_;
  std::map<std::pair<GroupId, std::thread::id>, SubmissionQueue> queues_;
  OrderKey just_submitted_;
  bool has_monitor_ = false;
  bool is_closed_ = false;

  std::mutex due_mutex_;  // Separate, since starting a call under `mutex_` can make a callback due.
  std::vector<CallbackPointer> newly_due_;
};

Sequencer& instance() { return process_local<Sequencer>(); }

}  // namespace

bool is_idle() { return !is_active; }
const void* running_callback() { return running; }

void submit(Submission submission) { instance().submit(std::move(submission)); }
void release(GroupId group) { instance().release(group); }
CallbackPointer attach(Attachment attachment) { return instance().attach(std::move(attachment)); }
void mark_due(const CallbackPointer& callback) { instance().mark_due(callback); }
void close() { instance().close(); }

void run(const CallbackPointer& callback, std::function<void()> body) {
  instance().run(callback, std::move(body));
}

void note_call(std::int64_t code, bool is_p2p) { instance().note_call(code, is_p2p); }

void note_call(bool is_p2p) {
  if (running != nullptr) note_call(running->code, is_p2p);
  if (inline_code) note_call(*inline_code, is_p2p);
}

InlineCallback::InlineCallback(std::int64_t code) : outer_(std::exchange(inline_code, code)) {}
InlineCallback::~InlineCallback() { inline_code = outer_; }

void note_blocked() {
  if (running != nullptr) running->last_seen_in_shoal = Clock::now();
}

}  // namespace shoal::pytorch::sequencer
