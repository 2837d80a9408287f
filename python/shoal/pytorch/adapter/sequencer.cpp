#include "sequencer.hpp"

#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <tuple>

#include "completers.hpp"
#include "errors.hpp"
#include "interrupts.hpp"

namespace shoal::pytorch::sequencer {

// A place in the order. Those of a callback's calls have the callback's place as their prefix.
using Position = std::vector<std::uint64_t>;

struct Callback : Attachment {
  explicit Callback(Attachment attachment) : Attachment(std::move(attachment)) {}

  Position next_position() {
    Position position = end;
    position.back() = positions_used++;
    return position;
  }

  std::thread::id thread;  // In whose order it is. A nested callback has that of the outer one.
  Position end;            // After all that it does.
  std::uint64_t positions_used = 0;
  GroupId first_group = 0;
  bool is_open = true;
  bool is_due = false;
  bool is_overtaken = false;  // It, or a callback that it is nested in.
  std::function<void()> body;
  std::optional<Clock::time_point> delays_shutdown_since;
  Clock::time_point started = Clock::time_point::max();
  std::atomic<Clock::time_point> last_seen_in_shoal = Clock::time_point::max();
};

namespace {

using namespace std::chrono_literals;
using Awaits = Attachment::Awaits;

// How long a future may stay pending before calls overtake its callback.
constexpr auto collective_grace = 5s;
constexpr auto transfer_grace = 2s;
constexpr auto shutdown_grace = 3s;
constexpr auto inspection_period = 25ms;
// Both bound the memory of a callback that listens for messages as long as the job lasts.
constexpr std::size_t max_depth = 64;
constexpr std::size_t max_overtaking_transfers = 1 << 16;

struct ByPosition {
  bool operator()(const CallbackPointer& a, const CallbackPointer& b) const {
    return a->end < b->end;
  }
};
using Callbacks = std::set<CallbackPointer, ByPosition>;

struct QueuedCall : Submission {
  std::thread::id thread;
  Clock::time_point since;
};

// Of one group's collectives, or of one thread's transfers in a group.
struct Queue {
  std::map<Position, QueuedCall> calls;
  bool is_taken = false;
};

thread_local Callback* running = nullptr;
thread_local std::optional<std::int64_t> inline_code;
std::atomic<bool> is_active = false;

template <class Key>
CallbackPointer first_before(const std::map<Key, Callbacks>& index, const Key& key,
                             const Position& position) {
  const auto found = index.find(key);
  if (found == index.end()) return nullptr;
  const CallbackPointer& first = *found->second.begin();
  return first->end < position ? first : nullptr;
}

template <class Key>
void erase_from(std::map<Key, Callbacks>& index, const Key& key, const CallbackPointer& callback) {
  const auto found = index.find(key);
  if (found != index.end() && found->second.erase(callback) != 0 && found->second.empty()) {
    index.erase(found);
  }
}

template <class... Words>
std::exception_ptr abort_for(const Submission& call, ErrorCode code, const Words&... words) {
  const Error error(code,
                    c10::str(call.name, " on \"", call.carrier.host.name(), "\": ", words...));
  // Other calls learn only of the abort, and a callback's error may never be read.
  std::fprintf(stderr, "shoal: %s\n", error.what());
  call.carrier.abort();
  return std::make_exception_ptr(error);
}

class Sequencer {
 public:
  void submit(Submission submission) {
    const Update update(*this);
    const std::thread::id thread = current_thread();
    const Sequence sequence = submission.sequence;
    Position position = next_position();
    if (running != nullptr) {
      running->last_seen_in_shoal = Clock::now();
      if (comes_too_late(sequence, position)) {
        submission.start(abort_for(submission, ErrorCode::mismatch,
                                   "a future's callback made this call after later calls had "
                                   "overtaken it, since the future was pending for seconds. Wait "
                                   "for the future first, or give the callback its own group."),
                         false);
        return;
      }
    }
    just_submitted_ = position;
    queues_[{sequence.group, sequence.is_transfer() ? thread : std::thread::id()}].calls.emplace(
        std::move(position), QueuedCall{std::move(submission), thread, Clock::now()});
  }

  void release(GroupId group) {
    const Update update(*this);
    queues_[{group, {}}].is_taken = false;
    last_progress_ = Clock::now();
  }

  CallbackPointer attach(Attachment attachment) {
    auto callback = std::make_shared<Callback>(std::move(attachment));
    const Update update(*this);
    callback->thread = current_thread();
    callback->end = next_position();
    if (running != nullptr && running->is_overtaken) mark_overtaken(*callback);
    const bool is_last = open_.size() == 1 && queues_.empty();
    if (callback->end.size() > max_depth && (is_last || callback->is_overtaken)) {
      callback->end = {positions_used_++};
    }
    callback->end.push_back(UINT64_MAX);
    const std::vector<GroupId>& groups = callback->groups;
    if (!groups.empty()) callback->first_group = groups.front();
    for (const bool is_transfer : {false, true}) {
      const bool may_wait = callback->awaits == Awaits::collectives ||
                            (callback->awaits == Awaits::transfers && !is_transfer);
      if (may_wait && calling_codes_.contains({callback->code, is_transfer})) {
        by_calls_[{callback->thread, is_transfer}].insert(callback);
      }
    }
    open_.insert(callback);
    by_thread_[callback->thread].insert(callback);
    for (const GroupId group : groups) by_group_[group].insert(callback);
    if (callback->awaits != Awaits::unknown) by_future_[callback->future].push_back(callback);
    return callback;
  }

  void note_call(std::int64_t code, bool is_transfer) {
    const std::lock_guard lock(mutex_);
    calling_codes_.emplace(code, is_transfer);
  }

  void mark_due(const CallbackPointer& callback) {
    const std::lock_guard lock(due_mutex_);
    newly_due_.push_back(callback);
  }

  void run(const CallbackPointer& callback, std::function<void()> body) {
    std::optional<Update> update(std::in_place, *this);
    if (callback->awaits == Awaits::unknown &&
        !(callback->is_open && running != nullptr && running->end < callback->end)) {
      // The future has completed after the callback's place, so that is where its calls belong.
      remove(callback);
      update.reset();
      return body();
    }
    callback->body = std::move(body);
    become_due(callback);
    const auto siblings = by_future_.find(callback->future);
    if (callback->awaits != Awaits::unknown && siblings->second.front() != callback) return;
    // Its calls may wait for earlier callbacks, which this thread may have yet to run or finish.
    if (running != nullptr || *open_.begin() != callback) return post(callback);
    update.reset();
    execute(callback);
  }

  void close() {
    const Update update(*this);
    is_closed_ = true;
  }

 private:
  // Holds the lock for a change, and then starts the calls that the change has set free.
  class Update {
   public:
    explicit Update(Sequencer& all) : all_(all), lock_(all.mutex_) { is_active = true; }
    Update(const Update&) = delete;
    Update& operator=(const Update&) = delete;
    // NOLINTNEXTLINE(bugprone-exception-escape): it only allocates a few nodes.
    ~Update() {
      if (!all_.is_closed_) all_.start_calls(started_);
      is_active = !all_.is_closed_ && !(all_.open_.empty() && all_.queues_.empty());
    }

   private:
    Sequencer& all_;
    std::vector<QueuedCall> started_;  // May hold the last copy of a communicator.
    const std::lock_guard<std::mutex> lock_;
  };
  using HistoryKey = std::tuple<std::int64_t, std::thread::id, GroupId>;

  static std::thread::id current_thread() {
    return running != nullptr ? running->thread : std::this_thread::get_id();
  }
  Position next_position() {
    return running != nullptr ? running->next_position() : Position{positions_used_++};
  }
  static HistoryKey history_key(const Callback& callback) {
    return {callback.code, callback.thread, callback.first_group};
  }

  // The transfers of a transfer's callback answer messages, whose order is that of their arrival.
  bool comes_too_late(const Sequence& sequence, const Position& position) const {
    if (!running->is_overtaken) return false;
    if (sequence.is_transfer() && running->awaits == Awaits::transfers) return false;
    const auto last = last_started_.find({running->thread, sequence});
    return last != last_started_.end() && position < last->second;
  }

  void mark_overtaken(Callback& callback) {
    if (!std::exchange(callback.is_overtaken, true)) ++overtaken_;
  }

  void become_due(const CallbackPointer& callback) {
    if (!callback->is_open) return;
    callback->is_due = true;
    by_thread_[callback->thread].insert(callback);
  }

  void remove(const CallbackPointer& callback) {
    if (!std::exchange(callback->is_open, false)) return;
    open_.erase(callback);
    erase_from(by_thread_, callback->thread, callback);
    for (const bool is_transfer : {false, true}) {
      erase_from(by_calls_, {callback->thread, is_transfer}, callback);
    }
    for (const GroupId group : callback->groups) erase_from(by_group_, group, callback);
    if (callback->is_overtaken && --overtaken_ == 0) last_started_.clear();
    last_progress_ = Clock::now();
  }

  void post(const CallbackPointer& callback) {
    completers::post([this, callback] { execute(callback); });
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
      const Update update(*this);
      remove(callback);
      if (callback->awaits == Awaits::unknown) return;
      const auto siblings = by_future_.find(callback->future);
      siblings->second.pop_front();
      if (siblings->second.empty()) return static_cast<void>(by_future_.erase(siblings));
      if (siblings->second.front()->body) post(siblings->second.front());
    });
    body();
  }

  // Whether `call` still has to wait for a callback of its own thread.
  bool is_behind_callback(const Position& position, const QueuedCall& call) {
    while (const CallbackPointer first = first_before(by_thread_, call.thread, position)) {
      if (first->is_due) return true;
      if (first->awaits == Awaits::unknown) {
        // No earlier callback is left that could complete its future.
        remove(first);
        continue;
      }
      const Clock::duration grace = std::min<Clock::duration>(
          first->awaits == Awaits::transfers ? transfer_grace : collective_grace,
          std::min<std::chrono::milliseconds>(call.timeout, 1h) / 2);
      if (!once_overtaken_.contains(history_key(*first)) && Clock::now() - call.since < grace) {
        return true;
      }
      once_overtaken_.insert(history_key(*first));
      mark_overtaken(*first);
      erase_from(by_thread_, first->thread, first);
    }
    return false;
  }

  // A callback of another group's future might use this group. But it might also await a peer that
  // is waiting here, and that only this group's end will release.
  bool delays_shutdown(const Position& position, const QueuedCall& call) {
    bool delays = false;
    for (const CallbackPointer& each : open_) {
      if (each->thread != call.thread || position < each->end) continue;
      if (each->awaits != Awaits::collectives && !each->is_due) continue;
      if (!each->delays_shutdown_since) each->delays_shutdown_since = Clock::now();
      delays |= Clock::now() - *each->delays_shutdown_since < shutdown_grace;
    }
    return delays;
  }

  bool must_wait(const Position& position, const QueuedCall& call) {
    const Sequence& sequence = call.sequence;
    if (!sequence.is_transfer() && first_before(by_group_, sequence.group, position)) return true;
    if (call.is_last) return delays_shutdown(position, call);
    return first_before(by_calls_, {call.thread, sequence.is_transfer()}, position) ||
           is_behind_callback(position, call);
  }

  void start_calls(std::vector<QueuedCall>& started) {
    std::unique_lock due_lock(due_mutex_);
    for (const CallbackPointer& callback : std::exchange(newly_due_, {})) become_due(callback);
    due_lock.unlock();
    for (auto& [key, queue] : queues_) {
      while (!queue.is_taken && !queue.calls.empty()) {
        auto& [position, call] = *queue.calls.begin();
        if (must_wait(position, call)) break;
        if (overtaken_ != 0 &&
            (!call.sequence.is_transfer() || last_started_.size() < max_overtaking_transfers)) {
          Position& last = last_started_[{call.thread, call.sequence}];
          last = std::max(last, position);
        }
        queue.is_taken = call.start(nullptr, position != just_submitted_);
        started.push_back(std::move(call));
        queue.calls.erase(queue.calls.begin());
      }
      if (!queue.calls.empty()) start_monitor();
    }
    just_submitted_.clear();
    std::erase_if(queues_,
                  [](auto& each) { return each.second.calls.empty() && !each.second.is_taken; });
  }

  void start_monitor() try {
    if (has_monitor_) return;
    std::thread(&Sequencer::monitor, this).detach();
    has_monitor_ = true;
  } catch (const std::system_error&) {
    // The next change tries again.
  }

  // Does what depends on time alone. It lasts until no call has queued for a second.
  void monitor() {
    pthread_setname_np(pthread_self(), "shoal-order");
    for (Clock::time_point last_needed = Clock::now();;) {
      std::this_thread::sleep_for(inspection_period);
      std::vector<std::map<Position, QueuedCall>> failed;
      const Update update(*this);
      if (!queues_.empty()) last_needed = Clock::now();
      if (is_closed_ || Clock::now() - last_needed > 1s) {
        has_monitor_ = false;
        return;
      }
      for (auto& [key, queue] : queues_) {
        if (queue.calls.empty() || queue.is_taken) continue;
        admit_delegated_calls(key.first, queue);
        if (const std::exception_ptr error = error_for(queue.calls.begin()->second)) {
          for (auto& [position, call] : queue.calls) call.start(error, true);
          failed.push_back(std::exchange(queue.calls, {}));
        }
      }
    }
  }

  // A callback that has long been waiting outside Shoal may have handed its calls to a thread.
  void admit_delegated_calls(GroupId group, Queue& queue) {
    const CallbackPointer first = first_before(by_group_, group, queue.calls.begin()->first);
    if (!first || first->last_seen_in_shoal.load() > Clock::now() - collective_grace) return;
    for (auto next = queue.calls.begin(); next != queue.calls.end();) {
      const auto each = next++;
      const QueuedCall& call = each->second;
      if (call.sequence.is_transfer()) return;
      if (call.thread == first->thread || call.since < first->started) continue;
      auto node = queue.calls.extract(each);
      node.key() = first->next_position();
      queue.calls.insert(std::move(node));
    }
  }

  std::exception_ptr error_for(const QueuedCall& call) const {
    if (std::exception_ptr error = call.carrier.error()) return error;
    // The second more lets a stalled call ahead of it time out first, and name the absent ranks.
    const auto waited = std::chrono::duration_cast<std::chrono::milliseconds>(
        Clock::now() - std::max(call.since, last_progress_) - 1s);
    if (call.sequence.is_transfer() || waited < call.timeout) return nullptr;
    return abort_for(call, ErrorCode::timeout, "it timed out after ",
                     std::chrono::duration<double>(call.timeout).count(),
                     " s behind an earlier future's callback, which has not returned.");
  }

  std::mutex mutex_;
  std::uint64_t positions_used_ = 0;
  Callbacks open_;
  std::map<std::thread::id, Callbacks> by_thread_;  // Without those that calls may overtake.
  // Those known to make transfers (true) or collectives, which no call of that kind overtakes.
  std::map<std::pair<std::thread::id, bool>, Callbacks> by_calls_;
  std::map<GroupId, Callbacks> by_group_;
  std::map<const void*, std::deque<CallbackPointer>> by_future_;  // These run one after another.
  std::map<std::pair<GroupId, std::thread::id>, Queue> queues_;
  Position just_submitted_;
  std::set<std::pair<std::int64_t, bool>> calling_codes_;
  std::set<HistoryKey> once_overtaken_;  // Calls do not wait for such a callback's future again.
  std::size_t overtaken_ = 0;  // Of the open callbacks. While there are any, starts are noted.
  std::map<std::pair<std::thread::id, Sequence>, Position> last_started_;
  Clock::time_point last_progress_;
  bool has_monitor_ = false;
  bool is_closed_ = false;

  std::mutex due_mutex_;  // Starting a call, under the other lock, can end one.
  std::vector<CallbackPointer> newly_due_;
};

// Never destroyed, since threads use it until the process ends. A forked child starts afresh.
Sequencer& instance() {
  static Sequencer* current = [] {
    pthread_atfork(nullptr, nullptr, [] {
      current = new Sequencer;
      is_active = false;
      running = nullptr;
    });
    return new Sequencer;
  }();
  return *current;
}

}  // namespace

bool is_idle() { return !is_active; }
void submit(Submission submission) { instance().submit(std::move(submission)); }
void release(GroupId group) { instance().release(group); }
CallbackPointer attach(Attachment attachment) { return instance().attach(std::move(attachment)); }
void mark_due(const CallbackPointer& callback) { instance().mark_due(callback); }
void close() { instance().close(); }

void run(const CallbackPointer& callback, std::function<void()> body) {
  instance().run(callback, std::move(body));
}

void note_call(std::int64_t code, bool is_transfer) { instance().note_call(code, is_transfer); }

void note_call(bool is_transfer) {
  if (running != nullptr) note_call(running->code, is_transfer);
  if (inline_code) note_call(*inline_code, is_transfer);
}

InlineCallback::InlineCallback(std::int64_t code) : outer_(std::exchange(inline_code, code)) {}
InlineCallback::~InlineCallback() { inline_code = outer_; }

void note_blocked() {
  if (running != nullptr) running->last_seen_in_shoal = Clock::now();
}

}  // namespace shoal::pytorch::sequencer
