// The network backend over TCP: non-blocking sockets under one epoll instance.
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <deque>
#include <optional>

#include "base/fail.hpp"
#include "base/process.hpp"
#include "transport/net/backend.hpp"

namespace shoal::detail {
namespace {

void watch(int epoll, int operation, int socket, StreamTag tag, std::uint32_t events) {
  epoll_event event{events, {.u64 = tag}};
  if (epoll_ctl(epoll, operation, socket, &event) != 0) fail_system("watch a socket");
}

// A firewall's ICMP message gives the same error as a closed port, but leaves a record.
bool has_icmp_error(int socket) {
  msghdr message{};
  return recvmsg(socket, &message, MSG_ERRQUEUE | MSG_DONTWAIT) >= 0;
}

StreamState state_after(int error, int socket) {
  switch (error) {
    case 0: return StreamState::closed;
    case ECONNRESET:
    case ECONNABORTED:
    case EPIPE: return StreamState::reset;
    case ECONNREFUSED: return has_icmp_error(socket) ? StreamState::blocked : StreamState::refused;
    case EACCES:
    case EPERM: return StreamState::blocked;
    default: return StreamState::silent;
  }
}

class TcpStream final : public ByteStream {
 public:
  // If `error` is set, the stream has failed, and `socket` is any descriptor that is readable.
  TcpStream(Descriptor socket, int error, int epoll, Seconds keep_alive, double rate)
      : socket_(std::move(socket)), error_(error), epoll_(epoll), keep_alive_(keep_alive) {
    const int period = static_cast<int>(std::clamp(keep_alive.count() / 4, 1.0, 3600.0));
    set_option(number(), SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(number(), IPPROTO_TCP, TCP_KEEPIDLE, period);
    set_option(number(), IPPROTO_TCP, TCP_KEEPINTVL, period);
    set_option(number(), IPPROTO_TCP, TCP_KEEPCNT, 127);
    // On a slow link, flows with the default buffers overflow its queue and starve each other.
    const double buffer = std::max<double>(rate * 2e-3, 32 << 10);
    if (rate > 0 && buffer < (200 << 10))
      set_option(number(), SOL_SOCKET, SO_SNDBUF, static_cast<int>(buffer));
  }
  ~TcpStream() override {
    if (tag_) epoll_ctl(epoll_, EPOLL_CTL_DEL, number(), nullptr);
  }

  void report_as(StreamTag tag) override {
    watch(epoll_, tag_ ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, number(), tag, events());
    tag_ = tag;
  }

  std::size_t write(std::span<const iovec> pieces) override {
    if (error_ != 0) return 0;
    const msghdr message = message_of(pieces);
    const ssize_t bytes = sendmsg(number(), &message, MSG_NOSIGNAL);
    // What the peer sent earlier must still be read, so only `read` changes the state.
    if (bytes < 0 && errno != EAGAIN && errno != EINTR) error_ = errno;
    return std::max<ssize_t>(bytes, 0);
  }

  std::size_t read(std::span<const iovec> pieces) override {
    msghdr message = message_of(pieces);
    const ssize_t bytes = pieces.size() == 1
                              ? recv(number(), pieces[0].iov_base, pieces[0].iov_len, 0)
                              : recvmsg(number(), &message, 0);
    if (bytes > 0) return bytes;
    // The kernel reports a reset once. After that, the socket reads as if it was closed in order.
    if (state != StreamState::open) return 0;
    if (error_ != 0 || bytes == 0 || (errno != EAGAIN && errno != EINTR)) {
      state = state_after(error_ != 0 ? error_ : bytes == 0 ? 0 : errno, number());
    }
    return 0;
  }

  void watch_writable(bool wanted) override {
    if (std::exchange(watches_writable_, wanted) == wanted || !tag_) return;
    watch(epoll_, EPOLL_CTL_MOD, number(), *tag_, events());
  }

  std::uint64_t unacknowledged() override {
    int bytes = 0;
    return error_ != 0 || ioctl(number(), SIOCOUTQ, &bytes) != 0 ? 0 : bytes;
  }

  void reset_on_close() override {
    const linger at_once{1, 0};
    setsockopt(number(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  }

  void expect_end() override {
    set_option(number(), IPPROTO_TCP, TCP_KEEPINTVL, 1);
    set_option(number(), IPPROTO_TCP, TCP_KEEPIDLE, 1);
  }

  // TCP_USER_TIMEOUT would not do: it would also end a connection to a rank that is merely stopped.
  void check_keepalive(Clock::time_point now) override {
    tcp_info info{};
    socklen_t length = sizeof info;
    if (getsockopt(number(), IPPROTO_TCP, TCP_INFO, &info, &length) != 0) return;
    const Seconds quiet =
        std::chrono::milliseconds(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
    const bool unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    if (info.tcpi_state == TCP_SYN_SENT ? now - created_at_ > keep_alive_
                                        : unanswered && quiet > keep_alive_) {
      state = StreamState::silent;
    }
  }

 private:
  int number() const { return socket_.get(); }
  std::uint32_t events() const { return watches_writable_ ? EPOLLIN | EPOLLOUT : EPOLLIN; }
  static msghdr message_of(std::span<const iovec> pieces) {
    msghdr message{};
    message.msg_iov = const_cast<iovec*>(pieces.data());
    message.msg_iovlen = std::min<std::size_t>(pieces.size(), IOV_MAX);
    return message;
  }

  // A forked child must not keep a dead rank's connections open.
  UninheritedDescriptor socket_;
  std::optional<StreamTag> tag_;
  int error_;
  int epoll_;
  Seconds keep_alive_;
  Clock::time_point created_at_ = Clock::now();
  bool watches_writable_ = false;
};

class TcpBackend final : public NetBackend {
 public:
  explicit TcpBackend(Seconds keep_alive)
      : epoll_(epoll_create1(EPOLL_CLOEXEC)), keep_alive_(keep_alive) {
    if (!epoll_) fail_system("watch sockets");
  }

  std::uint16_t listen(const Endpoint& address, double bytes_per_second) override {
    Descriptor socket = listen_at(address);
    const std::uint16_t port = Endpoint::local_end(socket).port;
    watch(epoll_.get(), EPOLL_CTL_ADD, socket.get(), networks_.size(), EPOLLIN);
    networks_.emplace_back(std::move(socket), address, bytes_per_second);
    return port;
  }

  void set_rate(int network, double bytes_per_second) override {
    networks_.at(network).rate = bytes_per_second;
  }

  std::unique_ptr<ByteStream> dial(int network, const Endpoint& peer) override {
    Descriptor socket = start_connecting(peer, networks_.at(network).address);
    const int error = socket ? 0 : errno;
    // A readable stand-in makes `poll` report this failure like one that comes later.
    if (!socket) socket = Descriptor(eventfd(1, EFD_CLOEXEC));
    if (!socket) fail_system("create a socket");
    return make_stream(std::move(socket), error, network);
  }

  std::size_t poll(std::span<StreamTag> ready) override {
    std::array<epoll_event, 64> events;
    const int room = static_cast<int>(std::min(events.size(), ready.size()));
    const int count = std::max(epoll_wait(epoll_.get(), events.data(), room, 0), 0);
    for (int i = 0; i < count; ++i) ready[i] = events.at(i).data.u64;
    return count;
  }

  std::unique_ptr<ByteStream> accept(int network) override {
    Descriptor socket = accept_from(networks_.at(network).listener.descriptor());
    return socket ? make_stream(std::move(socket), 0, network) : nullptr;
  }

  int descriptor() const override { return epoll_.get(); }

 private:
  struct LocalNetwork {
    LocalNetwork(Descriptor listener, const Endpoint& address, double rate)
        : listener(std::move(listener)), address(address), rate(rate) {}

    UninheritedDescriptor listener;
    Endpoint address;
    std::atomic<double> rate;
  };

  std::unique_ptr<ByteStream> make_stream(Descriptor socket, int error, int network) const {
    return std::make_unique<TcpStream>(std::move(socket), error, epoll_.get(), keep_alive_,
                                       networks_[network].rate);
  }

  Descriptor epoll_;
  Seconds keep_alive_;
  std::deque<LocalNetwork> networks_;
};

}  // namespace

std::unique_ptr<NetBackend> make_tcp_backend(Seconds keep_alive) {
  return std::make_unique<TcpBackend>(keep_alive);
}

}  // namespace shoal::detail
