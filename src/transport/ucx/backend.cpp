// The network backend over UCX. Each stream begins as a TCP connection, which carries the handshake
// and then the address of the acceptor's worker. That connection stays open to show liveness, since
// UCX alone may never notice a cut link, or a death while a forked child holds its sockets.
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

// Tells the dialer where to send. The worker's address follows it.
struct UcxOffer {
  static constexpr std::size_t longest_address = 64 << 10;

  std::uint32_t version;
  std::uint32_t address_bytes;
  std::uint64_t flow;
};

class UcxStream final : public ByteStream {
 public:
  UcxStream(std::unique_ptr<ByteStream> tcp, bool dials, UcxWorker& worker,
            std::vector<UcxStream*>& all)
      : tcp_(std::move(tcp)), dials_(dials), worker_(worker), all_(all) {
    tcp_->owner = this;
    all_.push_back(this);
  }
  ~UcxStream() override {
    std::erase(all_, this);
    if (flow_ != nullptr) worker_.abandon(*flow_);
  }

  // Frames go only from the dialer, so only the acceptor says where to send.
  void authenticated() override {
    flow_ = &worker_.open_flow();
    if (!dials_) offer();
    progress_tcp();
  }

  std::size_t write(std::span<const iovec> pieces) override {
    if (flow_ == nullptr) return tcp_->write(pieces);
    worker_.disarm();
    return flow_->write(pieces);
  }

  std::size_t read(std::span<const iovec> pieces) override {
    if (flow_ == nullptr) {
      const std::size_t bytes = tcp_->read(pieces);
      state = tcp_->state;
      return bytes;
    }
    // The peer's last frames may still be inside UCX when its TCP connection ends.
    if (!flow_->has_input() && !worker_.progress() && !flow_->has_input()) state = tcp_->state;
    return flow_->read(pieces);
  }

  void watch_writable(bool wanted) override {
    if (flow_ == nullptr) tcp_->watch_writable(wanted);
    watches_writable_ = wanted;
  }

  // Nothing unacknowledged is safe, since UCX's own sockets and queues end with the process.
  std::uint64_t at_risk() override {
    worker_.disarm();
    const std::uint64_t bytes = flow_->unacknowledged();
    awaits_flush_ = flow_->is_flushing();
    return bytes;
  }
  std::uint64_t unacknowledged() override {
    return flow_ == nullptr ? tcp_->unacknowledged() : at_risk();
  }
  void reset_on_close() override { tcp_->reset_on_close(); }
  void expect_end() override { tcp_->expect_end(); }

  void check_keepalive(Clock::time_point now) override {
    if (tcp_->state != StreamState::open) return;
    tcp_->check_keepalive(now);
    state = tcp_->state;
    if (flow_ == nullptr || !flow_->has_failed() || flow_->has_input()) return;
    // If the cause is the peer's death, the TCP connection will show that in a moment.
    if (!failed_at_) failed_at_ = now;
    if (now - *failed_at_ > std::chrono::milliseconds(200)) state = StreamState::broken;
  }

  bool is_authenticated() const { return flow_ != nullptr; }
  bool has_events() const {
    return flow_ != nullptr && (flow_->has_input() || tcp_->state != StreamState::open ||
                                (watches_writable_ && flow_->has_room()));
  }
  // True once for each flush, whose end a sleeping call may await.
  bool has_just_flushed() {
    return awaits_flush_ && !flow_->is_flushing() && std::exchange(awaits_flush_, false);
  }

  // Sends or receives the offer, and notices the end of the TCP connection.
  void progress_tcp() {
    std::array<char, 4096> buffer;
    const iovec room{buffer.data(), buffer.size()};
    const std::size_t bytes = tcp_->read({&room, 1});
    if (dials_ && !connected_) {
      received_.append(buffer.data(), bytes);
      take_offer();
    }
    if (unsent_.empty()) return;
    const iovec rest{unsent_.data(), unsent_.size()};
    unsent_.erase(0, tcp_->write({&rest, 1}));
    tcp_->watch_writable(!unsent_.empty());
  }

 private:
  void offer() {
    if (worker_.handle() == nullptr) return;
    const std::string& address = worker_.address();
    const UcxOffer own{wire_version, static_cast<std::uint32_t>(address.size()), flow_->id()};
    unsent_.append(bytes_in(own)).append(address);
  }

  void take_offer() {
    if (received_.size() < sizeof(UcxOffer)) return;
    const auto theirs = from_bytes<UcxOffer>(received_);
    if (theirs.version != wire_version || theirs.address_bytes > UcxOffer::longest_address) {
      tcp_->state = StreamState::invalid;
      return;
    }
    if (received_.size() < sizeof theirs + theirs.address_bytes) return;
    connected_ = true;
    worker_.connect(*flow_, &received_[sizeof theirs], theirs.flow);
    received_ = {};
  }

  std::unique_ptr<ByteStream> tcp_;
  bool dials_;
  UcxWorker& worker_;
  std::vector<UcxStream*>& all_;
  UcxFlow* flow_ = nullptr;  // From the end of the handshake on.
  std::string unsent_;
  std::string received_;
  bool connected_ = false;
  bool watches_writable_ = false;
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

  std::unique_ptr<ByteStream> dial(int network, const Endpoint& peer) override {
    return std::make_unique<UcxStream>(tcp_->dial(network, peer), true, worker_, streams_);
  }

  bool poll(std::vector<ByteStream*>& ready) override {
    std::vector<ByteStream*> tcp_streams;
    tcp_->poll(tcp_streams);
    for (const ByteStream* tcp : tcp_streams) {
      auto* const stream = static_cast<UcxStream*>(tcp->owner);
      stream->is_authenticated() ? stream->progress_tcp() : ready.push_back(stream);
    }
    worker_.progress();
    bool flushed = false;
    for (UcxStream* stream : streams_) {
      if (stream->has_events()) ready.push_back(stream);
      flushed |= stream->has_just_flushed();
    }
    return flushed;
  }

  std::unique_ptr<ByteStream> accept() override {
    std::unique_ptr<ByteStream> incoming = tcp_->accept();
    return incoming ? std::make_unique<UcxStream>(std::move(incoming), false, worker_, streams_)
                    : nullptr;
  }

  int arm() override {
    return std::ranges::none_of(streams_, &UcxStream::has_events) && worker_.arm() ? events_.get()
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
  std::vector<UcxStream*> streams_;
};

}  // namespace

std::unique_ptr<NetBackend> make_ucx_backend(Seconds keep_alive) {
  return std::make_unique<UcxBackend>(keep_alive);
}

}  // namespace shoal::detail
