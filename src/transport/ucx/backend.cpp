// The carrier over UCX. Each wire begins as a TCP connection, which brings the handshake and then
// the address of the acceptor's worker. It stays open as a lifeline, since UCX alone may never
// notice a cut link, or a death while a forked child holds its sockets.
#include "transport/net/backend.hpp"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <optional>

#include "base/fail.hpp"
#include "base/wire.hpp"
#include "transport/ucx/worker.hpp"

namespace shoal::detail {
namespace {

// The worker's address follows.
struct UcxOffer {
  static constexpr std::size_t longest_address = 64 << 10;

  std::uint32_t version;
  std::uint32_t address_bytes;
  std::uint64_t flow;
};

class UcxWire final : public Wire {
 public:
  UcxWire(std::unique_ptr<Wire> liveness_lock, bool dials, UcxWorker& worker,
          std::vector<UcxWire*>& all)
      : liveness_lock_(std::move(liveness_lock)), dials_(dials), worker_(worker), all_(all) {
    liveness_lock_->owner = this;
    all_.push_back(this);
  }
  ~UcxWire() override {
    std::erase(all_, this);
    if (flow_ != nullptr) worker_.abandon(*flow_);
  }

  // Frames go only from the dialer, so only the acceptor says where to send.
  void authenticated() override {
    flow_ = &worker_.open_flow();
    if (!dials_) offer();
    tend();
  }

  std::size_t write(std::span<const iovec> pieces) override {
    if (flow_ == nullptr) return liveness_lock_->write(pieces);
    worker_.disarm();
    return flow_->write(pieces);
  }

  std::size_t read(std::span<const iovec> pieces) override {
    if (flow_ == nullptr) {
      const std::size_t bytes = liveness_lock_->read(pieces);
      state = liveness_lock_->state;
      return bytes;
    }
    // The peer's last words may still be inside UCX when its lifeline ends.
    if (!flow_->has_input() && !worker_.progress() && !flow_->has_input())
      state = liveness_lock_->state;
    return flow_->read(pieces);
  }

  void watch_room(bool wanted) override {
    if (flow_ == nullptr) liveness_lock_->watch_room(wanted);
    watches_room_ = wanted;
  }

  // UCX's own sockets and queues end with the process.
  std::uint64_t at_risk() override {
    worker_.disarm();
    const std::uint64_t bytes = flow_->unacknowledged();
    awaits_flush_ = flow_->is_flushing();
    return bytes;
  }
  std::uint64_t unacknowledged() override {
    return flow_ == nullptr ? liveness_lock_->unacknowledged() : at_risk();
  }
  void reset_on_close() override { liveness_lock_->reset_on_close(); }
  void expect_end() override { liveness_lock_->expect_end(); }

  void check_pulse(Clock::time_point now) override {
    if (liveness_lock_->state != State::open) return;
    liveness_lock_->check_pulse(now);
    state = liveness_lock_->state;
    if (flow_ == nullptr || !flow_->has_failed() || flow_->has_input()) return;
    // If the cause is a death, the lifeline says so in a moment.
    if (!failed_at_) failed_at_ = now;
    if (now - *failed_at_ > std::chrono::milliseconds(200)) state = State::broken;
  }

  bool is_authenticated() const { return flow_ != nullptr; }
  bool has_news() const {
    return flow_ != nullptr && (flow_->has_input() || liveness_lock_->state != State::open ||
                                (watches_room_ && flow_->has_room()));
  }
  // True once for each flush, whose end a sleeping call may await.
  bool has_just_flushed() {
    return awaits_flush_ && !flow_->is_flushing() && std::exchange(awaits_flush_, false);
  }

  // Moves the offer along, and notices the lifeline's end.
  void tend() {
    std::array<char, 4096> buffer;
    const iovec room{buffer.data(), buffer.size()};
    const std::size_t bytes = liveness_lock_->read({&room, 1});
    if (dials_ && !connected_) {
      heard_.append(buffer.data(), bytes);
      take_offer();
    }
    if (unsent_.empty()) return;
    const iovec rest{unsent_.data(), unsent_.size()};
    unsent_.erase(0, liveness_lock_->write({&rest, 1}));
    liveness_lock_->watch_room(!unsent_.empty());
  }

 private:
  void offer() {
    if (worker_.handle() == nullptr) return;
    const std::string& address = worker_.address();
    const UcxOffer own{wire_version, static_cast<std::uint32_t>(address.size()), flow_->id()};
    unsent_.append(reinterpret_cast<const char*>(&own), sizeof own).append(address);
  }

  void take_offer() {
    UcxOffer theirs{};
    if (heard_.copy(reinterpret_cast<char*>(&theirs), sizeof theirs) < sizeof theirs) return;
    if (theirs.version != wire_version || theirs.address_bytes > UcxOffer::longest_address) {
      liveness_lock_->state = State::invalid;
      return;
    }
    if (heard_.size() < sizeof theirs + theirs.address_bytes) return;
    connected_ = true;
    worker_.connect(*flow_, &heard_[sizeof theirs], theirs.flow);
    heard_ = {};
  }

  std::unique_ptr<Wire> liveness_lock_;
  bool dials_;
  UcxWorker& worker_;
  std::vector<UcxWire*>& all_;
  UcxFlow* flow_ = nullptr;  // From the end of the handshake on.
  std::string unsent_;
  std::string heard_;
  bool connected_ = false;
  bool watches_room_ = false;
  bool awaits_flush_ = false;
  std::optional<Clock::time_point> failed_at_;
};

class UcxBackend final : public NetBackend {
 public:
  explicit UcxBackend(Seconds keep_alive)
      : tcp_(make_tcp_backend(keep_alive)), events_(epoll_create1(EPOLL_CLOEXEC)) {
    for (const int source : {tcp_->arm(), worker_.events()}) {
      epoll_event event{EPOLLIN, {}};
      if (!events_ || epoll_ctl(events_.get(), EPOLL_CTL_ADD, source, &event) != 0)
        fail_system("watch UCX");
    }
  }

  std::uint16_t listen(const Endpoint& address, double /*bytes_per_second*/) override {
    return tcp_->listen(address, 0);
  }
  // UCX sizes its own buffers.
  void set_rate(int /*network*/, double /*bytes_per_second*/) override {}

  std::unique_ptr<Wire> dial(int network, const Endpoint& peer) override {
    return std::make_unique<UcxWire>(tcp_->dial(network, peer), true, worker_, wires_);
  }

  bool poll(std::vector<Wire*>& ready) override {
    std::vector<Wire*> liveness_locks;
    tcp_->poll(liveness_locks);
    for (const Wire* liveness_lock : liveness_locks) {
      auto* const wire = static_cast<UcxWire*>(liveness_lock->owner);
      wire->is_authenticated() ? wire->tend() : ready.push_back(wire);
    }
    worker_.progress();
    bool flushed = false;
    for (UcxWire* wire : wires_) {
      if (wire->has_news()) ready.push_back(wire);
      flushed |= wire->has_just_flushed();
    }
    return flushed;
  }

  std::unique_ptr<Wire> accept() override {
    std::unique_ptr<Wire> caller = tcp_->accept();
    return caller ? std::make_unique<UcxWire>(std::move(caller), false, worker_, wires_) : nullptr;
  }

  int arm() override {
    const auto has_news = [](const UcxWire* wire) { return wire->has_news(); };
    return std::none_of(wires_.begin(), wires_.end(), has_news) && worker_.arm() ? events_.get()
                                                                                 : -1;
  }

  void stop() override {
    if (worker_.handle() != nullptr)
      epoll_ctl(events_.get(), EPOLL_CTL_DEL, worker_.events(), nullptr);
    worker_.stop();
  }

 private:
  UcxWorker worker_;
  std::unique_ptr<NetBackend> tcp_;
  Descriptor events_;
  std::vector<UcxWire*> wires_;
};

}  // namespace

std::unique_ptr<NetBackend> make_ucx_backend(Seconds keep_alive) {
  return std::make_unique<UcxBackend>(keep_alive);
}

}  // namespace shoal::detail
