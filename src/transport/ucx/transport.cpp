// A rank's channels over UCX: their lock, and the thread that keeps them moving.
#include "transport/ucx/transport.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>
#include <unordered_set>

#include "base/fail.hpp"
#include "support/thread.hpp"
#include "transport/net/net_progress_thread.hpp"
#include "transport/ucx/channel_table.hpp"

namespace shoal::detail::ucx {
namespace {

using namespace std::chrono_literals;

class UcxTransport;

class UcxChannel final : public MessageChannel {
 public:
  UcxChannel(UcxTransport& transport, ChannelTable::Channel& state)
      : transport_(transport), state_(state) {}

  bool send(const OutgoingMessage& message) override;
  bool has_unread_send() override;
  void post(Signature signature, std::span<const iovec> pieces) override;
  const ArrivedMessage* peek(bool polls) override;
  void take() override;

 private:
  UcxTransport& transport_;
  ChannelTable::Channel& state_;
};

class UcxTransport final : public MessageTransport {
 public:
  explicit UcxTransport(const UcxSetup& setup);
  ~UcxTransport() override {
    progress_thread_.reset();
    stop();
  }

  MessageChannel& channel(std::uint64_t group, int peer, int channel_set) override {
    const Guard guard(*this);
    ChannelTable::Channel& state = table_.channel(group, peer, channel_set);
    return channels_[group].try_emplace({peer, channel_set}, *this, state).first->second;
  }
  void withdraw(std::uint64_t group) override {
    const Guard guard(*this);
    if (table_.withdraw(group)) wake_background();
  }
  void retire(std::uint64_t group) override {
    const Guard guard(*this);
    channels_.erase(group);
    if (table_.retire(group)) wake_background();
  }
  void poll() override;
  void before_sleep() override { progress_thread_->take_over(); }
  std::optional<Signature> unread(std::uint64_t group, int peer) override {
    const Guard guard(*this);
    return table_.unread(group, peer);
  }
  // A call completes only once its messages have arrived, so no status can overtake them. It can
  // overtake the acknowledgements for which the peer's call still waits, so these are counted.
  MessageCounts messages_sent(std::uint64_t group, int peer) override {
    if (is_lock_stuck_) return {};
    const Guard guard(*this);
    return table_.counts(group, peer, &ChannelState::acknowledgements_sent);
  }
  MessageCounts messages_arrived(std::uint64_t group, int peer) override {
    const Guard guard(*this);
    return table_.counts(group, peer, &ChannelState::acknowledgements_arrived);
  }
  std::uint64_t copied_bytes() const override { return table_.copied_bytes(); }
  void on_blob(int peer, std::span<const std::byte> blob) override {
    notify({peer, std::string(reinterpret_cast<const char*>(blob.data()), blob.size())});
  }
  void on_peer_ended(int peer) override { notify({peer, std::nullopt}); }
  bool flush() override;
  void stop() override;

 private:
  friend class UcxChannel;

  // What the control plane has said of a peer: a blob, or else that it has ended.
  struct Notice {
    int peer;
    std::optional<std::string> blob;
  };
  // Takes the lock ahead of the threads that only poll.
  class Guard {
   public:
    explicit Guard(UcxTransport& transport) : lock_(transport.mutex_, std::try_to_lock) {
      if (lock_) return;
      ++transport.waiters_;
      lock_.lock();
      --transport.waiters_;
    }

   private:
    NoCancellation no_cancellation_;
    std::unique_lock<std::mutex> lock_;
  };

  Links& links() { return table_.links(); }
  void notify(Notice notice);
  void read_notices();
  bool advance(bool polls);
  void advance_in_call(bool polls);
  void submit(ChannelTable::Channel& channel);
  int progress_in_background();
  void wake_background();
  std::unique_lock<std::mutex> lock_for_exit();

  Doorbell& doorbell_;
  Descriptor events_{epoll_create1(EPOLL_CLOEXEC)};
  Descriptor wake_event_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};

  // The control plane's notices take only this lock, so they never wait for UCX.
  std::mutex notices_mutex_;
  std::vector<Notice> notices_;
  std::unordered_set<int> ended_;
  std::atomic<bool> has_notices_{false};

  std::mutex mutex_;
  std::atomic<int> waiters_{0};
  std::atomic<bool> is_lock_stuck_{
      false};  // The exiting thread, which answers probes, may hold it.
  ChannelTable table_;
  // By group, and then by peer and channel set.
  std::unordered_map<std::uint64_t, std::map<std::pair<int, int>, UcxChannel>> channels_;
  bool is_armed_ = false;
  int failed_arms_ = 0;
  std::optional<NetProgressThread> progress_thread_;
};

UcxTransport::UcxTransport(const UcxSetup& setup)
    : doorbell_(setup.doorbell), table_(setup.rank, setup.control, events_.get()) {
  epoll_event event{EPOLLIN, {}};
  if (!wake_event_ || epoll_ctl(events_.get(), EPOLL_CTL_ADD, wake_event_.get(), &event) != 0) {
    fail_system("watch UCX");
  }
  progress_thread_.emplace([this] { return progress_in_background(); });
}

void UcxTransport::notify(Notice notice) {
  {
    const std::lock_guard lock(notices_mutex_);
    if (!notice.blob && !ended_.insert(notice.peer).second) return;
    notices_.push_back(std::move(notice));
    has_notices_ = true;
  }
  const NoCancellation no_cancellation;
  eventfd_write(wake_event_.get(), 1);
}

void UcxTransport::read_notices() {
  std::unique_lock lock(notices_mutex_);
  const std::vector<Notice> notices = std::exchange(notices_, {});
  has_notices_ = false;
  lock.unlock();
  for (const auto& [peer, blob] : notices)
    blob ? links().on_blob(peer, *blob) : links().on_peer_ended(peer);
}

// Returns whether UCX may have more to do at once.
bool UcxTransport::advance(bool polls) {
  if (links().has_left()) return false;
  if (has_notices_) read_notices();
  Worker* const worker = links().worker();
  const bool moved = polls && worker != nullptr && worker->progress();
  const bool has_changed = table_.advance();
  if (has_changed) doorbell_.fence_and_ring();
  return moved || has_changed;
}

// Any use of the worker may consume the event that the background thread sleeps on.
void UcxTransport::wake_background() {
  if (std::exchange(is_armed_, false)) eventfd_write(wake_event_.get(), 1);
}

void UcxTransport::advance_in_call(bool polls) {
  progress_thread_->note_poll();
  wake_background();
  advance(polls);
}

void UcxTransport::submit(ChannelTable::Channel& channel) {
  if (!channel.has_work()) return;
  table_.enqueue(channel);
  advance_in_call(/*polls=*/false);
}

void UcxTransport::poll() {
  if (waiters_.load(std::memory_order_relaxed) != 0) return;
  const NoCancellation no_cancellation;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock) advance_in_call(/*polls=*/true);
}

int UcxTransport::progress_in_background() {
  {
    const Guard guard(*this);
    is_armed_ = false;
    eventfd_t unused = 0;
    eventfd_read(wake_event_.get(), &unused);
    // UCX signals only new events, so the old ones must have run out.
    if (advance(/*polls=*/true)) {
      failed_arms_ = 0;
      return -1;
    }
    is_armed_ = links().worker() == nullptr || (!links().is_closing() && links().worker()->arm());
    failed_arms_ = is_armed_ ? 0 : std::min(failed_arms_ + 1, 400);
    if (is_armed_) return events_.get();
  }
  // UCX has no event for room in a peer's shared-memory queue, which a stopped peer never makes.
  if (failed_arms_ > 50) std::this_thread::sleep_for(failed_arms_ * 10us);
  return -1;
}

// A signal handler that exits may have interrupted this very thread, with the lock held.
std::unique_lock<std::mutex> UcxTransport::lock_for_exit() {
  std::unique_lock lock(mutex_, std::defer_lock);
  ++waiters_;
  for (const Clock::time_point limit = Clock::now() + 1s; !lock.try_lock() && Clock::now() < limit;)
    std::this_thread::yield();
  --waiters_;
  is_lock_stuck_ = !lock;
  return lock;
}

// The data of completed calls has arrived already.
bool UcxTransport::flush() {
  const NoCancellation no_cancellation;
  const std::unique_lock lock = lock_for_exit();
  if (lock) links().leave();
  return true;
}

// A worker must not be left at exit, when UCX's destructors free the tables that it uses.
void UcxTransport::stop() {
  const NoCancellation no_cancellation;
  const std::unique_lock lock = lock_for_exit();
  if (lock) links().stop();
}

bool UcxChannel::send(const OutgoingMessage& message) {
  const UcxTransport::Guard guard(transport_);
  if (!state_.send(message)) {
    transport_.advance_in_call(/*polls=*/true);
    if (!state_.send(message)) return false;
  }
  transport_.submit(state_);
  return true;
}

bool UcxChannel::has_unread_send() {
  const UcxTransport::Guard guard(transport_);
  if (!state_.has_unread_send(/*has_peer_ended=*/false)) return false;
  transport_.advance_in_call(/*polls=*/true);
  return !transport_.links().has_left() &&
         state_.has_unread_send(transport_.links().has_ended(state_.peer()));
}

void UcxChannel::post(Signature signature, std::span<const iovec> pieces) {
  const UcxTransport::Guard guard(transport_);
  state_.post(signature, pieces);
  transport_.submit(state_);
}

const ArrivedMessage* UcxChannel::peek(bool polls) {
  const UcxTransport::Guard guard(transport_);
  if (const ArrivedMessage* const message = state_.peek()) return message;
  transport_.submit(state_);
  if (polls) transport_.advance_in_call(/*polls=*/true);
  return state_.peek();
}

void UcxChannel::take() {
  const UcxTransport::Guard guard(transport_);
  state_.take();
  transport_.submit(state_);
}

}  // namespace
}  // namespace shoal::detail::ucx

namespace shoal::detail {

std::unique_ptr<MessageTransport> make_ucx_transport(const UcxSetup& setup) {
  return std::make_unique<ucx::UcxTransport>(setup);
}

}  // namespace shoal::detail
